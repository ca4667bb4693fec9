"""The program on each board: it finds a server, trains on local data and sends updates."""
