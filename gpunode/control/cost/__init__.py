"""Keeps the record of when a stack's nodes ran, and works out their cost and their budgets."""
