"""Response functions, which give a unit's probabilities from its scaled field."""
