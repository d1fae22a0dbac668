"""What is done on a host ahead of its steps."""
