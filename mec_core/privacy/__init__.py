"""Differential privacy and secure aggregation: the parts shared by devices and servers."""
