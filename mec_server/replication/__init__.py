"""Leaderless replication: each server pulls the records and checkpoints that it lacks."""
