"""The only part of mecfl that needs torch."""
