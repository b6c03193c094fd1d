"""Weighted sums and maxima of rows."""
