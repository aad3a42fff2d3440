"""Batch jobs: a grid of points, each stored in a file named by a hash of its parameters."""
