"""Ports that follow from names, so that they stay the same from one `up` to the next."""

import zlib

FIRST, COUNT = 20_000, 10_000  # below every system's range for outgoing connections
_HIGHEST = 65_535


class Ports:
    """The loopback ports of one machine."""

    def __init__(self) -> None:
        self._users: dict[int, str] = {}

    def reserve(self, port: int, user: str) -> None:
        if port > _HIGHEST:
            raise ValueError(f"counts up past {_HIGHEST}; start lower")
        if self._users.setdefault(port, user) != user:
            raise ValueError(f"gives port {port} to both {self._users[port]} and {user}; change it")

    def derive(self, user: str, salt: str = "") -> int:
        start = zlib.crc32(f"{salt}/{user}".encode())
        candidates = (FIRST + (start + step) % COUNT for step in range(COUNT))
        port = next(port for port in candidates if port not in self._users)
        self._users[port] = user
        return port
