"""The most that a stack may hold of each thing. docs/steps.md states these limits."""

MOST_FILES = 100_000  # in one upload
