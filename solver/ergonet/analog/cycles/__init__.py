"""The cycle-free condition: certificates that it holds, and witness cycles where it fails."""
