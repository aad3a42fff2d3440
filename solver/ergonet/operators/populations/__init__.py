"""P on the numbers of +1 units in classes of exchangeable units."""
