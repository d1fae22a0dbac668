"""What a fleet will cost, and what it has cost."""
