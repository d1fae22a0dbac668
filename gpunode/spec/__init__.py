"""Models of the stack file and of the stack's outputs."""
