"""Representations of the transition matrix P, with the common interface of `base`."""
