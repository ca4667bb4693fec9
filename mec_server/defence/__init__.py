"""Detecting and excluding poisoned updates."""
