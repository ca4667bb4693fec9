"""Experiments made of many simulations: comparison grids and simulated studies."""
