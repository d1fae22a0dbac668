"""Deals with nodes that may have been parked or started since the state last saw them."""
