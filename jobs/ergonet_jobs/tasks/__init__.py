"""Computations on one network. The commands and the points of a batch job both run these tasks."""
