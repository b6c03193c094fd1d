"""Kets from tables, and from amplitudes and phases."""
