"""Correlations, entropies and entropy production of a distribution."""
