"""Reads the node's logs, whoever writes them, as lines that have a time."""
