"""Large networks at low noise, restricted to the states near their attractors."""
