"""Norms, weights, superpositions and matrices of kets."""
