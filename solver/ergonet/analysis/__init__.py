"""Memories of a network: absorbing states, attractors, metastability and reversibility."""
