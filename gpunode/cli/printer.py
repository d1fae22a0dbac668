"""Shows the progress of a call to a cloud, where no Pulumi is there to show it."""

import sys


class Printer:
    def __init__(self, subject: str) -> None:
        self._subject, self._last = subject, ""

    def progress(self, text: str) -> None:
        if text != self._last:
            self._last = text
            print(f"{self._subject}: {text}", file=sys.stderr, flush=True)

    note = warn = progress
