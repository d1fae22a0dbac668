"""Asks the clouds what could be rented now: for the groups of a stack, or for one model."""
