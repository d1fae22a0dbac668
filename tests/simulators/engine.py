#!/usr/bin/python3
"""Stands in for `vllm` or `sglang`, by the name that it is called by. Neither serves on a CPU.

It answers with what it was started with. A model's config.json steers it: `fatal` is a line to die
with, on the rank `fatal_rank`, and `refusal` is a status to answer with. A request's `until` names
a file: the stream stops halfway until that exists. As the real ones do, it opens ports on all
addresses for its ranks. Its keys, its socket, its fetching of media and its use of nvcc follow vLLM
0.34.0 and SGLang 0.5.23.
"""

import argparse
import http.server
import json
import os
import re
import shutil
import socket
import socketserver
import subprocess
import sys
import threading
import time
import urllib.parse
import urllib.request
from pathlib import Path

IS_VLLM = Path(sys.argv[0]).name == "vllm"


def settings():
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("command", choices=["serve"])
    parser.add_argument("model" if IS_VLLM else "--model-path")
    for flag in ("--host", "--served-model-name", "--tool-call-parser"):
        parser.add_argument(flag)
    for flag in ("--master-addr", "--master-port") if IS_VLLM else ("--dist-init-addr",):
        parser.add_argument(flag)
    for flag, usual in (("--port", None), ("--nnodes", 1), ("--node-rank", 0)):
        parser.add_argument(flag, type=int, default=usual)
    parser.add_argument("--uds" if IS_VLLM else "--config")
    parser.add_argument("--tokenizer-worker-num", type=int, default=1)
    parser.add_argument("--allowed-media-domains", nargs="+")
    return parser.parse_known_args()[0]


def die(line):
    print(line, "Engine core initialization failed", sep="\n", flush=True)
    os._exit(1)


def compile_kernels():
    """vLLM does so only if there is an nvcc. SGLang must, and only its wheel comes without one."""
    on_path = Path(shutil.which("nvcc") or "/usr/local/cuda/bin/nvcc")
    home = Path(os.environ.get("CUDA_HOME") or on_path.parents[1])
    nvcc = home / "bin/nvcc"
    if IS_VLLM and nvcc.exists():
        release = re.search(r"release (\d+)\.(\d+)", subprocess.getoutput(f"{nvcc} --version"))
        if tuple(map(int, release.groups())) < (12, 9):
            die("RuntimeError: SM 12.x requires CUDA >= 12.9")
    if not IS_VLLM and sys.prefix != sys.base_prefix and sys.argv[0].startswith(sys.prefix):
        if not os.access(nvcc, os.X_OK):
            die(f"/bin/sh: 1: {nvcc}: not found")
        if not (home / "lib64/libcudart.so").exists():
            die("/usr/bin/ld: cannot find -lcudart: No such file or directory")


def watch(connection):
    connection.recv(1)
    die("a rank has left")


def meet(options):
    """The head returns the address of each other rank. Those never return."""
    host, _, port = (
        f"{options.master_addr}:{options.master_port}" if IS_VLLM else options.dist_init_addr
    ).rpartition(":")
    while options.node_rank:
        try:
            connection = socket.create_connection((host, int(port)), 2)
        except OSError:
            time.sleep(0.2)
            continue
        connection.settimeout(None)
        connection.sendall(b"%d\n" % options.node_rank)
        watch(connection)
    listener, ranks = socket.create_server(("", int(port))), {}
    listener.settimeout(15)
    KEPT.append(listener)
    while len(ranks) < options.nnodes - 1:
        try:
            connection, (address, _) = listener.accept()
        except TimeoutError:
            die("timed out waiting for the other ranks")
        ranks[int(connection.recv(16))] = address
        threading.Thread(target=watch, args=(connection,), daemon=True).start()
    return ranks


def check_domain(url):
    allowed = OPTIONS.allowed_media_domains
    if allowed and urllib.parse.urlsplit(url).hostname not in allowed:
        raise ValueError("the URL must be from one of the allowed domains")


class Redirects(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, *arguments):
        if not IS_VLLM:
            check_domain(arguments[-1])
        elif os.environ.get("VLLM_MEDIA_URL_ALLOW_REDIRECTS") == "0":
            return None
        return super().redirect_request(*arguments)


def fetch_media(request):
    contents = [message["content"] for message in request.get("messages", [])]
    for part in (part for content in contents if isinstance(content, list) for part in content):
        if (url := part.get("image_url", {}).get("url", "")).startswith("http"):
            check_domain(url)
            urllib.request.build_opener(urllib.request.ProxyHandler({}), Redirects).open(
                url
            ).close()


class Handler(http.server.BaseHTTPRequestHandler):
    def reply(self, text, content_type="application/json"):
        self.send_response(200)
        self.send_header("Content-Type", content_type)
        self.end_headers()
        self.wfile.write(text.encode())

    def address_string(self):
        return "client"  # one on a socket has no address

    def lacks_key(self):
        is_open = not KEY or self.path.startswith(("/health", "/ready", "/metrics"))
        return not is_open and self.headers["Authorization"] != f"Bearer {KEY}"

    def do_GET(self):
        if self.lacks_key():
            return self.send_error(401)
        if self.path not in ("/v1/models", "/health" if IS_VLLM else "/ready"):
            return self.send_error(404)
        return self.reply(json.dumps({"data": [{"id": OPTIONS.served_model_name}]}))

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.lacks_key():
            return self.send_error(401)
        if "refusal" in CONFIG:
            return self.send_error(CONFIG["refusal"])
        try:
            fetch_media(request)
        except (OSError, ValueError):
            return self.send_error(400)
        if not request.get("stream"):
            message = {"role": "assistant", "content": '<tool_call>{"name": "get_weather"}'}
            if request.get("tools") and OPTIONS.tool_call_parser == CONFIG.get("parser"):
                name = request["tools"][0]["function"]["name"]
                message = {"role": "assistant", "tool_calls": [{"function": {"name": name}}]}
            return self.reply(json.dumps({"choices": [{"message": message}]}))
        text = json.dumps(REPORT)
        parts = ({"choices": [{"delta": {"content": part}}]} for part in (text[:1], text[1:]))
        first, *rest = (f"data: {data}\n\n" for data in (*map(json.dumps, parts), "[DONE]"))
        self.reply(first, "text/event-stream")
        while "until" in request and not Path(request["until"]).exists():
            time.sleep(0.02)
        return self.wfile.write("".join(rest).encode())


if sys.argv[1:] == ["--version" if IS_VLLM else "version"]:
    sys.exit()
OPTIONS = settings()
CONFIG = json.loads(
    Path(OPTIONS.model if IS_VLLM else OPTIONS.model_path, "config.json").read_text()
)
KEY = None if IS_VLLM or not OPTIONS.config else Path(OPTIONS.config).read_text().split()[1]
assert not KEY or OPTIONS.tokenizer_worker_num == 1, "several tokenizers take no key"
if not IS_VLLM:
    print(f"server_args={{'api_key': {KEY!r}}}", flush=True)
CACHE = Path(os.environ["VLLM_CACHE_ROOT" if IS_VLLM else "SGLANG_CACHE_DIR"])
CACHE.mkdir(exist_ok=True)
with (CACHE / "command-lines.jsonl").open("a") as file:
    print(json.dumps([Path(sys.argv[0]).name, *sys.argv[1:]]), file=file)
if "fatal" in CONFIG and CONFIG.get("fatal_rank", 0) == OPTIONS.node_rank:
    die(CONFIG["fatal"])
if os.environ["CUDA_VISIBLE_DEVICES"] == "MIG-none":
    die("RuntimeError: No CUDA GPUs are available")
compile_kernels()
KEPT = [socket.create_server(("", 0))]
REPORT = {
    "arguments": sys.argv[1:],
    "environment": dict(os.environ),
    "uid": os.getuid(),
    "pid": os.getpid(),
    "config": CONFIG,
    "ranks": meet(OPTIONS) if OPTIONS.nnodes > 1 else {},
}
socketserver.TCPServer.request_queue_size = 128  # a burst must not overflow it
if IS_VLLM and OPTIONS.uds:
    socketserver.ThreadingUnixStreamServer(OPTIONS.uds, Handler).serve_forever()
http.server.ThreadingHTTPServer((OPTIONS.host, OPTIONS.port), Handler).serve_forever()
