"""The agent's connection to a server. These modules import neither NumPy, pydantic nor torch."""
