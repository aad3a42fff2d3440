"""The leading eigenvalues of P, and its spectral gaps to high relative accuracy."""
