"""Wakes parked nodes without Pulumi, and finds those that only a `pulumi up` can bring back."""
