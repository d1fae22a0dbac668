"""Measures gpunode beside its peers, on the tests' hosts. Run `scripts/benchmark`."""
