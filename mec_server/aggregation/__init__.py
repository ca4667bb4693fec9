"""Rules that combine a round's accepted updates into one step, and the types that they share."""
