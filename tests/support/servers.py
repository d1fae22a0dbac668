"""Ends the tests' own servers."""

import contextlib
import socket


def close(server):
    """Wakes the server's loop, which would notice its end only at its next poll."""
    with contextlib.suppress(OSError):
        server.socket.shutdown(socket.SHUT_RD)
    server.shutdown()
    server.server_close()
