"""People who keep asking llama.cpp, through OpenAI's client, and who never try a second time."""

import contextlib
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import openai

from tests.support.stacks import eventually

_WORD = " the"  # one token, which is forced, so that each answer's whole text is known
_numbers = itertools.count()


@dataclass
class Request:
    is_streamed: bool
    tokens: int = 16
    text: str = ""
    usage: object = None
    has_begun: bool = False
    error: Exception | None = None

    @property
    def is_whole(self):
        return self.text == _WORD * self.tokens and bool(self.usage) and not self.error

    def send(self, client):
        # Each is a conversation of its own, so all replicas get some. All are equally long.
        messages = [{"role": "user", "content": f"{next(_numbers):06}"}]
        body = {"model": "smol", "messages": messages, "max_tokens": self.tokens, "temperature": 0}
        body["extra_body"] = {"logit_bias": [[_WORD, 100]]}
        create = client.chat.completions.create
        try:
            if self.is_streamed:
                for chunk in create(**body, stream=True, stream_options={"include_usage": True}):
                    self.has_begun, self.usage = True, chunk.usage
                    self.text += "".join(choice.delta.content or "" for choice in chunk.choices)
            else:
                reply = create(**body)
                self.text, self.usage = reply.choices[0].message.content, reply.usage
        except Exception as error:
            self.error = error
        return self

    def start(self, client):
        """Returns the thread that sends it."""
        thread = threading.Thread(target=self.send, args=(client,), daemon=True)
        thread.start()
        return thread


def client(url, key, verify=True):
    connections = openai.DefaultHttpxClient(verify=verify, trust_env=False)
    return openai.OpenAI(base_url=url, api_key=key, max_retries=0, http_client=connections)


class Loop:
    """Runs during the body of a `with`, and for a few requests more."""

    PEOPLE = ((True, 0), (True, 0.5), (False, 0.5))  # whether each streams, and how long it pauses

    def __init__(self, client):
        self.requests = []  # those that have ended
        self._client, self._is_over = client, threading.Event()
        self._threads = [
            threading.Thread(target=self._ask, args=kind, daemon=True) for kind in self.PEOPLE
        ]

    def _ask(self, is_streamed, pause):
        """One asks without a pause, so that a stream runs at any moment. The others spare cores."""
        while not self._is_over.wait(pause):
            self.requests.append(request := Request(is_streamed).send(self._client))
            if request.error:
                self._is_over.wait(0.1)

    def go_on(self):
        """Returns once requests that start after this call have ended."""
        enough = len(self.requests) + 2 * len(self._threads)
        eventually(lambda: len(self.requests) >= enough)

    @property
    def failed(self):
        return [request for request in self.requests if not request.is_whole]

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, kind, *exception):
        try:
            if not kind:
                self.go_on()
        finally:
            self._is_over.set()
        if not kind:
            eventually(lambda: not any(thread.is_alive() for thread in self._threads))
            print(f"{len(self.failed)} of {len(self.requests)} requests failed")


class Trickle(Loop):
    PEOPLE = ((True, 0.5),)


class Crowd(Loop):
    PEOPLE = ((True, 0), (False, 0)) * 3


@contextlib.contextmanager
def rush(client):
    """Asks for the list of models so often that a gap of milliseconds fails a request."""
    is_over = threading.Event()

    def ask():
        while not is_over.wait(0.005):
            client.models.list()

    with ThreadPoolExecutor() as pool:
        askers = [pool.submit(ask) for _ in range(3)]
        try:
            yield
        finally:
            is_over.set()
    for asker in askers:
        asker.result()
