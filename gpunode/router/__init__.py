"""One URL for a stack: it admits clients, chooses a replica, holds requests and counts usage."""
