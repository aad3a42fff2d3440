"""Passage times, committors, absorption probabilities and transient distributions."""
