"""Grouping the devices of a job by application, so that each cluster trains its own model."""
