"""The lifecycle of jobs on real devices: scheduling, initialisation, training and recovery."""
