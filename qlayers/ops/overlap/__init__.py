"""Products of two states."""
