"""Synchronous updates with any weights, by dense products of two factors of each row of P."""
