"""Absorbing and almost absorbing states, by branch and bound."""
