"""Benchmarks of the path from a client to an engine. They run on loopback, without hosts."""
