"""A web page on loopback that calls a stack from a real headless Chromium."""

import contextlib
import http.server
import json
import os
import signal
import subprocess
import tempfile
import threading
from pathlib import Path

from tests.support.machines import debian
from tests.support.machines.visitors import QUESTION
from tests.support.stacks import eventually

BLOCKED = "TypeError: Failed to fetch"  # all that a page learns when CORS forbids its request
_OPTIONS = ["--headless", "--disable-gpu", "--no-first-run"]
_OFFLINE = ["--disable-quic", "--disable-background-networking", "--disable-component-update"]
_OFFLINE += ["--disable-sync", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]


def calls(variables):
    """OpenAI's call and Anthropic's, made from what `gpunode env --json` printed."""
    body = {"model": variables["OPENAI_MODEL"], "messages": [{"role": "user", "content": QUESTION}]}
    body |= {"max_tokens": 10, "temperature": 0, "stream": True}
    bearer = {"Authorization": f"Bearer {variables['OPENAI_API_KEY']}", "X-Stainless-Lang": "js"}
    own = {"x-api-key": variables["ANTHROPIC_API_KEY"], "anthropic-version": "2023-06-01"}
    return [
        {
            "url": f"{variables['OPENAI_BASE_URL']}/chat/completions",
            "headers": bearer,
            "body": body,
        },
        {"url": f"{variables['ANTHROPIC_BASE_URL']}/v1/messages", "headers": own, "body": body},
    ]


class _Handler(http.server.BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def do_GET(self):
        self.send_response(200)
        self.send_header("Content-Type", "text/html")
        self.end_headers()
        if self.path == "/targets":
            self.wfile.write(json.dumps(self.server.targets).encode())
        else:
            self.wfile.write(Path(__file__).with_name("page.html").read_bytes())

    def do_POST(self):
        self.server.results = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.send_response(204)
        self.end_headers()


class Site(http.server.ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.origin = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()

    def visit(self, targets):
        """Returns for each call its answer, its status if that is an error, or `BLOCKED`."""
        self.targets, self.results = targets, None
        command = [debian.installed("chromium"), *_OPTIONS, *_OFFLINE]
        command += ["--no-sandbox"] * (os.geteuid() == 0)  # as root it does not start otherwise
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:
            log = Path(home, "log")
            with log.open("w") as file:
                browser = subprocess.Popen(
                    [*command, f"--user-data-dir={home}/data", self.origin],
                    env={"PATH": os.environ["PATH"], "HOME": home, "TMPDIR": home},
                    stdout=file,
                    stderr=file,
                    start_new_session=True,
                )
            try:
                eventually(lambda: self.results or browser.poll() is not None, 300)
                assert self.results, log.read_text()
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(browser.pid, signal.SIGKILL)
                browser.wait()
        return self.results
