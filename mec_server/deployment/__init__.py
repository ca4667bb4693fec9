"""Checking finished models, deploying them to devices, and deciding when to retrain."""
