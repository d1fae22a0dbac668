"""Benchmarks of a node's downloads. They run on loopback, without hosts."""
