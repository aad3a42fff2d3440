"""The stationary distribution, by iterative aggregation with an error estimate."""
