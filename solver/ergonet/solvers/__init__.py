"""Algorithms on the operator interface, and their results."""
