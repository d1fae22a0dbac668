"""Looks models up from the operator's side: their commit, their size and their shape."""
