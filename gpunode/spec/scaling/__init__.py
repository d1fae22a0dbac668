"""The keys under `scale`."""
