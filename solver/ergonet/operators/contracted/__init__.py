"""P for sparse connectivity, applied by tensor contraction."""
