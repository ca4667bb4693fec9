"""Masking, noise and budget accounting for everything that a device releases."""
