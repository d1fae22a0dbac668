"""The error with which the router itself answers a request."""


class Refusal(Exception):
    """Ends a request. `code` is for programs and metrics, and `message` for people."""

    def __init__(
        self, status: int, code: str, message: str, retry_after: float | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.code, self.message = status, code, message
        self.retry_after = retry_after  # in seconds
