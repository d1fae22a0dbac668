"""The watchdog that parks or destroys a node when it is idle, or has run for too long."""
