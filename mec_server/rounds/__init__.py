"""The logic of a round, independent of the transport, the storage and the defence."""
