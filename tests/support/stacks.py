"""A Pulumi project in a folder of its own, driven through the `pulumi` and `gpunode` commands."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import time
import urllib.parse
from dataclasses import dataclass
from pathlib import Path

import openai
import yaml

from gpunode.remote.ssh import sshd
from tests.support import vault
from tests.support.checkpoint import Checkpoint

REPOSITORY = Path(__file__).parent.parent.parent
WORKER = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
NET = str(int(os.environ.get("SYSTEMD_HOST_NET", "77")) + WORKER)
PROJECT = f"gpunode{NET}"  # loopback ports follow from it, and all runs share those
NOWHERE = "http://127.0.0.1:1"
PLAIN_HTTP = {"trust_env": False, "verify": False}  # or httpx takes 0.1 s to read its authorities
CLOUD_URLS = ["HYPERSTACK_API_URL", "LAMBDA_API_URL", "RUNPOD_API_URL", "VAST_URL"]
CLOUD_PREFIXES = ("HYPERSTACK_", "LAMBDA_", "OS_", "RUNPOD_", "VAST_")  # of their variables
REDIRECTED = ["GPUNODE_GITHUB_URL", "GPUNODE_GITHUB_API_URL", "GPUNODE_OLLAMA_URL", "HF_ENDPOINT"]
REDIRECTED += [*CLOUD_URLS, "GPUNODE_IP_LOOKUP_URL"]
AWKWARD = 'it\'s "$(touch pwned)" `id` 100% %h {env.HOME} {} [a]* \\ ; # é'
ONE_THREAD = ["-t", "1"]  # on busy cores llama.cpp is faster so
LLAMACPP = {"model": {"hf": "test/smol", "name": "smol"}, "device": "cpu", "context": 512}
LLAMACPP |= {"args": ONE_THREAD}


def eventually(condition, seconds=120):
    end = time.monotonic() + seconds
    while (asked := time.monotonic()) and not condition():
        assert asked < end, "it did not happen"
        # A costly question is asked less often, to leave the cores to what it waits for.
        time.sleep(min(0.05 + 3 * (time.monotonic() - asked), 1))


def answer(url, key, model):
    """The official client's streamed answer."""
    client = openai.OpenAI(base_url=url, api_key=key, max_retries=0, timeout=120)
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    stream = client.chat.completions.create(
        model=model, messages=messages, temperature=0, max_tokens=10, stream=True
    )
    parts = [chunk.choices[0].delta.content for chunk in stream if chunk.choices]
    assert len(parts) > 1
    return "".join(filter(None, parts))


def answers_again(url, key, model):
    def works():
        with contextlib.suppress(openai.APIError):
            return "Paris" in answer(url, key, model)
        return False

    eventually(works)


@dataclass
class Run:
    text: str
    changes: dict  # the name of each resource that changed, and how
    plugin_changes: dict  # the same for those of pulumi-openstack


class Stack:
    def __init__(self, folder, environment=None, name="test", secrets_provider=vault.PROVIDER):
        self.folder, self.name = folder, name
        self.printed = ""  # by every command so far
        (folder / "backend").mkdir(parents=True)
        project = yaml.safe_load((REPOSITORY / "Pulumi.yaml").read_text())
        project["name"] = PROJECT
        project["runtime"]["options"]["virtualenv"] = sys.prefix
        (folder / "Pulumi.yaml").write_text(yaml.safe_dump(project))
        shutil.copy(REPOSITORY / "__main__.py", folder)
        inherited = {
            k: v
            for k, v in os.environ.items()
            if not k.startswith(("PULUMI_", "HF_TOKEN", "VAULT_", *CLOUD_PREFIXES))
        }
        self.environment = {
            **inherited,
            "PULUMI_BACKEND_URL": (folder / "backend").as_uri(),
            "PULUMI_HOME": str(folder / "pulumi-home"),
            "PULUMI_CONFIG_PASSPHRASE": "test",
            **(vault.environment() if secrets_provider == vault.PROVIDER else {}),
            "PULUMI_SKIP_UPDATE_CHECK": "true",
            "PULUMI_DISABLE_AUTOMATIC_PLUGIN_ACQUISITION": "true",
            "PULUMI_DEBUG_COMMANDS": "true",  # for --event-log
            **dict.fromkeys(REDIRECTED, NOWHERE),
            "CI": "",
            "XDG_CONFIG_HOME": str(folder),
            **(environment or {}),
        }
        self.pulumi("stack", "init", name, "--secrets-provider", secrets_provider)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        """Hosts are thrown away, but a local node must not outlive its test."""
        eventually(lambda: not self._kill_what_is_left())
        shutil.rmtree(self.folder)

    def _kill_what_is_left(self):
        """All that runs on a local node has its home in the project, but for its sshd."""
        home, left = os.fsencode(self.folder / ".gpunode") + b"/", set(self.processes())
        for folder in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if home in (folder / "environ").read_bytes():
                    left.add(int(folder.name))
        for node in self.folder.glob(".gpunode/*/*/ssh/alive"):
            sshd.stop(node.parent.parent)
        for pid in left:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        return left

    def local(self, node):
        return self.folder / ".gpunode" / self.name / node

    def configure(self, groups=None, **keys):
        path = self.folder / f"Pulumi.{self.name}.yaml"
        content = yaml.safe_load(path.read_text())
        keys |= {} if groups is None else {"groups": groups}
        content.setdefault("config", {}).update({f"gpunode:{k}": v for k, v in keys.items()})
        path.write_text(yaml.safe_dump(content))
        return self

    def rename(self, project, name):
        self.pulumi("stack", "rename", f"organization/{project}{NET}/{name}")
        path = self.folder / "Pulumi.yaml"
        path.write_text(yaml.safe_dump(yaml.safe_load(path.read_text()) | {"name": project + NET}))
        self.pulumi("stack", "select", name)
        self.name = name

    def set_secret(self, path, value):
        self.pulumi("config", "set", "--secret", "--path", f"gpunode:{path}", "--", value)

    def start(self, *command, **options):
        options = {"stdin": subprocess.DEVNULL, "stderr": subprocess.STDOUT, **options}
        return subprocess.Popen(
            command,
            cwd=options.pop("cwd", self.folder),
            env=self.environment,
            stdout=options.pop("stdout", subprocess.PIPE),
            text=True,
            start_new_session=True,
            **options,
        )

    def _run(self, command, ok, stdin=None, **options):
        with self.start(*command, stdin=subprocess.PIPE, **options) as process:
            try:
                text = process.communicate(stdin)[0]
            except BaseException:
                process.kill()
                raise
        self.printed += text
        assert ok in (None, process.returncode == 0), f"exit status {process.returncode}:\n{text}"
        assert ok is None or ("Traceback" not in text and "a fault in gpunode" not in text), text
        return text

    def pulumi(self, *arguments, ok=True):
        return self._run(["pulumi", "--non-interactive", *arguments], ok)

    def gpunode(self, *arguments, ok=True, **options):
        return self._run(["gpunode", *arguments], ok, **options)

    def _operate(self, *arguments, ok):
        log = self.folder / "events.jsonl"
        text = self.pulumi(*arguments, "--event-log", str(log), ok=ok)
        events = map(json.loads, log.read_text().splitlines())
        steps = [e["resourcePreEvent"]["metadata"] for e in events if "resourcePreEvent" in e]

        def changes(package):
            return {
                step["urn"].rpartition("::")[2]: step["op"]
                for step in steps
                if step["op"] not in ("same", "refresh") and step["type"].startswith(package)
            }

        return Run(text, changes("pulumi-python"), changes("openstack"))

    def up(self, *arguments, ok=True):
        return self._operate("up", "--yes", "--skip-preview", *arguments, ok=ok)

    def preview(self, *arguments, ok=True):
        return self._operate("preview", "--diff", *arguments, ok=ok)

    def destroy(self, *arguments, ok=True):
        return self._operate("destroy", "--yes", "--skip-preview", *arguments, ok=ok)

    def cancel(self, ok=True):
        """What docs/troubleshooting.md says to do after a kill."""
        for path in (self.folder / "backend").rglob("*.attrs"):
            if not path.stat().st_size:
                path.unlink()
        self.pulumi("cancel", "--yes", ok=ok)

    def checkpoint(self):
        url = urllib.parse.urlsplit(self.environment["PULUMI_BACKEND_URL"])
        project = yaml.safe_load((self.folder / "Pulumi.yaml").read_text())["name"]
        path = Path(urllib.parse.unquote(url.path), ".pulumi/stacks", project, f"{self.name}.json")
        return Checkpoint(path, self.environment["PULUMI_CONFIG_PASSPHRASE"])

    def raw_outputs(self):
        return self.checkpoint().raw_outputs()

    def outputs(self):
        return self.checkpoint().outputs()

    def resources(self):
        known = self.checkpoint().resources
        return {resource["name"] for resource in known if resource["type"].startswith("pulumi-py")}

    def status(self):
        return json.loads(self.gpunode("status", "--json", ok=None))

    @contextlib.contextmanager
    def running(self, *command, name=None):
        """Yields the process and the file that its output goes to."""
        path = self.folder / f"{name or command[1]}.log"
        with path.open("w") as log, self.start(*command, stdout=log) as process:
            try:
                yield process, path
            finally:
                if process.poll() is None:
                    os.killpg(process.pid, signal.SIGKILL)

    @contextlib.contextmanager
    def tunnel(self):
        with self.running("gpunode", "tunnel") as (process, log):
            eventually(lambda: process.poll() is not None or "/v1" in log.read_text())
            assert "/v1" in log.read_text(), log.read_text()
            yield log

    def processes(self):
        """The command line of each living process that a command of this stack started."""
        mark, found = f"PULUMI_HOME={self.environment['PULUMI_HOME']}".encode(), {}
        for folder in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if mark in (folder / "environ").read_bytes().split(b"\0"):
                    found[int(folder.name)] = (folder / "cmdline").read_text().replace("\0", " ")
        return found
