"""Plans a stack's router: where it runs, whom it admits, and how it reaches the nodes."""
