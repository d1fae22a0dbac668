"""The rig's settings, and plain HTTP to its services. The working folder is the rig's DIR."""

import http.client
import json
import os
import time
from pathlib import Path

S = dict(line.split("=", 1) for line in Path("etc/settings").read_text().splitlines())
NAMES = ["keystone", "placement", "glance", "neutron", "cinder", "nova"]
PORT = {name: int(S["PORT"]) + n for n, name in enumerate(NAMES)}
URL = {name: f"http://127.0.0.1:{port}" for name, port in PORT.items()}
REGION, ZONE, DOMAIN = S["REGION"], S["ZONE"], "123456"


def call(method, url, body=None, token=None, headers=(), timeout=120):
    """Returns the decoded body, with the token that Keystone issued (if any) under "id"."""
    host, _, path = url.removeprefix("http://").partition("/")
    sent = {"Content-Type": "application/json", "Accept": "application/json", **dict(headers)}
    if token:
        sent["X-Auth-Token"] = token
    connection = http.client.HTTPConnection(host, timeout=timeout)
    connection.request(
        method, "/" + path, json.dumps(body) if isinstance(body, dict) else body, sent
    )
    reply = connection.getresponse()
    text = reply.read()
    connection.close()
    if reply.status >= 400:
        raise RuntimeError(f"{method} {url}: {reply.status} {text[:300]}")
    return {"id": reply.getheader("X-Subject-Token"), **json.loads(text or "{}")}


def answers(name):
    try:
        return bool(call("GET", URL[name], timeout=10))
    except (OSError, RuntimeError):
        return False


def until(condition):
    while not condition():
        time.sleep(0.1)


def login(user, password, project, domain):
    where = {"domain": {"name": domain}}
    return call(
        "POST",
        URL["keystone"] + "/v3/auth/tokens",
        {
            "auth": {
                "identity": {
                    "methods": ["password"],
                    "password": {"user": {"name": user, "password": password, **where}},
                },
                "scope": {"project": {"name": project, **where}},
            }
        },
    )


def mark(step):
    Path(f"state/{step}.done").touch()


def done(step):
    return os.path.exists(f"state/{step}.done")
