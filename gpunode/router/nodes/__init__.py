"""The side that faces the nodes: which replicas answer, and which one gets a request."""
