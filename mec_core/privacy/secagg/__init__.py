"""Secure aggregation (SecAgg+): the parts shared by devices and servers."""
