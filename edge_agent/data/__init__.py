"""Reading the data that a device's owner points at."""
