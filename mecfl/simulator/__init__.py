"""A federation in one process: the server's round logic with simulated devices."""
