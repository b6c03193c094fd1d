"""Functions of eigenvalues and singular values."""
