"""Attractors of the noiseless dynamics, their basins, and their cores under noise."""
