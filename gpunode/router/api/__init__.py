"""The side that faces clients: their requests, their answers, and errors in their own API."""
