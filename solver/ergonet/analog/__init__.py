"""Deterministic analog networks."""
