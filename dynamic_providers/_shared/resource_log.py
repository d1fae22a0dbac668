"""Reports on a resource's row in Pulumi's display."""

import contextlib
import threading
import time
from collections.abc import Iterator

from dynamic_providers._pulumi import display, engine
from gpunode.state import notices
from gpunode.state.resources import condition
from gpunode.state.resources.base import Inputs, context_of

_REDRAW_SECONDS = 0.5
# Without a terminal each update of a row is a line. So a row shows progress only after it has
# been silent for a while, and that while grows with each such line.
_FIRST_SILENCE, _LONGEST_SILENCE = 10, 120
_WIDTH = 200
_BLANK = " "


class _Row:
    """Paces what one row shows. Progress that comes too early is kept until its turn."""

    def __init__(self, urn: str) -> None:
        self._urn, self._lock = urn, threading.RLock()
        self._shown = self._kept = ""
        self._timer: threading.Timer | None = None
        self._silence: float = _REDRAW_SECONDS if display.redraws_rows() else _FIRST_SILENCE
        self._since = time.monotonic()

    def progress(self, text: str) -> None:
        with self._lock:
            self._kept = text
            if not self._timer:
                wait = max(self._since + self._silence - time.monotonic(), 0)
                self._timer = threading.Timer(wait, self._show_what_is_kept)
                self._timer.daemon = True
                self._timer.start()

    def _show_what_is_kept(self) -> None:
        with self._lock:
            if self._timer is threading.current_thread():  # else something else has been shown
                self.show("info", self._kept, ephemeral=True)
                if not display.redraws_rows():
                    self._silence = min(2 * self._silence, _LONGEST_SILENCE)

    def _drop_what_is_kept(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = None

    def show(self, severity: engine.Severity, text: str, ephemeral: bool) -> None:
        with self._lock:
            self._drop_what_is_kept()
            if not (ephemeral and text == self._shown):
                self._shown, self._since = text if ephemeral else "", time.monotonic()
                engine.log(self._urn, severity, text, ephemeral)

    def clear(self) -> None:
        """Pulumi leaves a row's last text beside `updated`, where it would look like the result."""
        with self._lock:
            self._drop_what_is_kept()
            if self._shown:
                self.show("info", _BLANK, ephemeral=True)


_rows: dict[str, _Row] = {}  # of the operations under way, by URN


@contextlib.contextmanager
def operation(props: Inputs) -> Iterator[None]:
    """Makes all reports on the resource share one pace, and clears its row at the end."""
    urn = context_of(props).get("urn", "")
    row = _rows[urn] = _Row(urn)
    try:
        yield
    finally:
        _rows.pop(urn, None)
        row.clear()


class ResourceLog:
    def __init__(self, props: Inputs) -> None:
        self._urn = context_of(props).get("urn", "")
        self._title = props.get("title")

    def _show(self, severity: engine.Severity, text: str, ephemeral: bool) -> None:
        (_rows.get(self._urn) or _Row(self._urn)).show(severity, text, ephemeral)

    def progress(self, text: str) -> None:
        """Shows how far an operation is, if it takes long enough for anyone to wonder."""
        if text.strip() and (row := _rows.get(self._urn)):
            row.progress(text[:_WIDTH])

    def note(self, text: str) -> None:
        """Shows a text at once, until the next one takes its place."""
        self._show("info", text[:_WIDTH], ephemeral=True)

    def tell(self, text: str) -> None:
        """Shows a text that stays in the summary."""
        self._show("info", text, ephemeral=False)

    def warn(self, text: str) -> None:
        self.warn_untitled(f"{self._title}: {text}")

    def warn_untitled(self, text: str) -> None:
        self._show("warning", text, ephemeral=False)

    def drift(self, findings: list[str]) -> str:
        """Warns of the findings, if there are any, and returns them as a `condition`."""
        if found := condition.joined(findings):
            self.warn(notices.drift(found))
        return found
