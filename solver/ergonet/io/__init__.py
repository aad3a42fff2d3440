"""Reading networks from files, and storing results and checkpoints."""
