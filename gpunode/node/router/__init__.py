"""Runs the stack's router as a service: its installation, its table, and what it reports."""
