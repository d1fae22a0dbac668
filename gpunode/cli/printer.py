"""Shows the progress of work on a node or in a cloud, where no Pulumi is there to show it."""

import re
import sys
import time

_REPEAT_SECONDS = 15


class Printer:
    def __init__(self, subject: str) -> None:
        self._subject, self._last, self._printed = subject, "", 0.0

    def note(self, text: str) -> None:
        if text != self._last:
            self._last, self._printed = text, time.monotonic()
            print(f"{self._subject}: {text}", file=sys.stderr, flush=True)

    warn = note

    def progress(self, text: str) -> None:
        """Prints the text, unless only its numbers have changed since a moment ago."""
        is_news = re.sub(r"\d+", "", text) != re.sub(r"\d+", "", self._last)
        if is_news or time.monotonic() - self._printed >= _REPEAT_SECONDS:
            self.note(text)

    def take(self, stream: str, text: str) -> None:
        """Prints a line of a step's run. Its failure is left to the error that follows."""
        if stream == "progress":
            self.progress(text)
        elif stream not in ("out", "err"):
            self.note(text)
