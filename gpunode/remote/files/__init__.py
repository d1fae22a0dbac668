"""Moves files between this machine and a node."""
