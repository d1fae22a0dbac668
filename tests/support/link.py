"""A network link of limited speed, for the server of downloads."""

import threading
import time

_SLACK_SECONDS = 0.05  # a sender that woke late may catch up this much, as a socket's buffer allows


class Pace:
    """Hands out turns so that those who take them send no more than `per_second` together."""

    def __init__(self, per_second):
        self._per_second, self._lock, self._free = per_second, threading.Lock(), None

    def turn(self, count):
        """Returns the moment at which `count` more bytes have passed."""
        with self._lock:
            now = time.monotonic()
            start = now if self._free is None else max(self._free, now - _SLACK_SECONDS)
            self._free = start + count / self._per_second
            return self._free


class Link:
    """All connections share `per_second` bytes, and none gets more than `per_connection`."""

    def __init__(self, per_second, per_connection=None):
        self.per_second, self.per_connection = per_second, per_connection or per_second
        self.block = int(min(max(self.per_connection / 25, 1), 1 << 18))
        self._shared = Pace(per_second)

    def connection(self):
        """Returns a function that waits until a new connection may send so many bytes."""
        own = Pace(self.per_connection)

        def wait(count):
            time.sleep(max(max(own.turn(count), self._shared.turn(count)) - time.monotonic(), 0))

        return wait


def throttled():
    """A link of 50 MB/s, of which each connection gets an eighth, as users of the Hub report."""
    return Link(50e6, 50e6 / 8)
