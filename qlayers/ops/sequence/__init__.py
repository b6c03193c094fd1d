"""Attention and scans over time."""
