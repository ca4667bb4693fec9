"""The data path between a server and its attached devices."""
