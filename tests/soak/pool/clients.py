"""Requests to the stand-in engine through a router. None is tried a second time."""

import contextlib
import json
import secrets
import threading

import openai

from tests.soak.stack_file import SERVED
from tests.support.clients import steady
from tests.support.stacks import eventually

_LONGEST_WAIT = 300


class Request:
    """It is sent at once. One that `is_held` stops halfway through its answer, until `release`."""

    def __init__(self, client, is_held=False):
        self.go = f"opt/go-{secrets.token_hex(4)}" if is_held else ""
        self.model, self.error, self.has_begun = "", None, False
        self._thread = threading.Thread(target=self._send, args=(client,), daemon=True)
        self._thread.start()

    def _send(self, client):
        more, text = {"until": f"/{self.go}"} if self.go else {}, ""
        try:
            for chunk in client.chat.completions.create(
                model=SERVED, messages=[], stream=True, extra_body=more, timeout=_LONGEST_WAIT
            ):
                self.has_begun = True
                text += "".join(choice.delta.content or "" for choice in chunk.choices)
            self.model = json.loads(text)["config"]["repository"]
        except Exception as error:
            self.error = error

    @property
    def status(self):
        if isinstance(self.error, openai.APIStatusError):
            return self.error.status_code
        return None if self.error else 200

    def begun(self):
        eventually(lambda: self.has_begun or self.error, _LONGEST_WAIT)
        return self

    def ended(self):
        self._thread.join(_LONGEST_WAIT)
        assert not self._thread.is_alive(), "a request does not end"
        return self

    def release(self, hosts):
        for host in hosts:
            (host.root / self.go).touch()
        return self


def send(url, key, count=1, is_held=False):
    client = steady.client(url, key)
    return [Request(client, is_held) for _ in range(count)]


@contextlib.contextmanager
def trickle(url, key):
    """One person keeps asking meanwhile. Yields the list of the requests."""
    client, requests, is_over = steady.client(url, key), [], threading.Event()

    def ask():
        while not is_over.wait(0.5):
            requests.append(request := Request(client))
            request.ended()

    (thread := threading.Thread(target=ask, daemon=True)).start()
    try:
        yield requests
    finally:
        is_over.set()
    thread.join()
