"""A real federation on one computer."""
