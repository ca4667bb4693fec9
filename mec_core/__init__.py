"""What agents and servers must agree on."""
