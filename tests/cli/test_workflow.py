"""The GitHub workflow: checked by actionlint, and its scripts run by bash with the real gh."""

import http.server
import json
import os
import subprocess
import threading
from types import SimpleNamespace

import pytest
import yaml

from gpunode.cli import workflow
from gpunode.common.errors import GpunodeError
from gpunode.keys import ssh_keys
from tests.support import assets, programs
from tests.support.stacks import AWKWARD, NOWHERE

STACK = "organization/chat/prod"
BOT = {"login": "github-actions[bot]"}


def project(folder):
    return SimpleNamespace(folder=folder, full_name=lambda: STACK)


@pytest.fixture
def path(tmp_path):
    assets.run("git", "init", "-q", tmp_path)
    workflow.write(project(tmp_path / "infra" / "my gpus"), "release/1.x")
    return tmp_path / ".github/workflows/gpunode-chat-prod.yml"


@pytest.fixture
def run(path, tmp_path):
    """Runs a step as GitHub does. `gpunode` and `pulumi` only say how they were called."""
    steps = {s.get("name"): s for s in yaml.safe_load(path.read_text())["jobs"]["gpunode"]["steps"]}
    for name in ("gpunode", "pulumi"):
        script = f'#!/bin/sh\nprintf "%s|" {name} "$@"; eval "$ALSO"\n'
        (tmp_path / name).write_text(script)
        (tmp_path / name).chmod(0o755)

    def run(name, **variables):
        env = dict.fromkeys(steps[name]["env"], "") | {"STACK": STACK, "HOME": str(tmp_path)}
        env["PATH"] = f"{tmp_path}:{programs.github_tools()}/bin:{os.environ['PATH']}"
        env |= {"RUNNER_TEMP": str(tmp_path), "GITHUB_STEP_SUMMARY": str(tmp_path / "summary")}
        command = ["bash", "--noprofile", "--norc", "-eo", "pipefail", "-c", steps[name]["run"]]
        options = {"capture_output": True, "text": True, "cwd": tmp_path}
        return subprocess.run(command, env=env | variables, **options)

    return run


def test_actionlint_and_shellcheck_pass(path, tmp_path):
    lint = [programs.github_tools() / "bin/actionlint", path]
    assets.run(*lint, cwd=tmp_path)
    path.write_text(path.read_text().replace('--stack "$STACK"', "--stack $STACK"))
    assert "SC2086" in subprocess.run(lint, cwd=tmp_path, capture_output=True, text=True).stdout


@pytest.mark.parametrize("cloud", ["HYPERSTACK", "LAMBDA", "RUNPOD", "VAST"])
def test_each_clouds_key_is_named_and_passed(path, cloud):
    text, secret = path.read_text(), f"{cloud}_API_KEY"
    [step] = (s for s in yaml.safe_load(text)["jobs"]["gpunode"]["steps"] if s.get("name") == "Run")
    assert step["env"][secret] == f"${{{{ secrets.{secret} }}}}"
    assert secret in text.partition("\nname:")[0]


def test_no_expression_reaches_a_shell(path):
    content = yaml.safe_load(path.read_text())
    assert not any("${{" in step.get("run", "") for step in content["jobs"]["gpunode"]["steps"])
    assert content["defaults"]["run"]["working-directory"] == "infra/my gpus"


def test_bad_places_are_refused_and_nothing_is_overwritten(path, tmp_path, tmp_path_factory):
    path.write_text("mine")
    cases = {
        "already has": (tmp_path, "main"),
        "cannot name the folder": (tmp_path / "${{ secrets.X }}", "main"),
        "cannot name the branch": (tmp_path, "it's"),
        "run git init": (tmp_path_factory.mktemp("plain"), "main"),
    }
    for said, (folder, branch) in cases.items():
        with pytest.raises(GpunodeError, match=said):
            workflow.write(project(folder), branch)
    assert path.read_text() == "mine"


def test_each_action_runs_its_command(run, tmp_path):
    assert run("Run", ACTION="park").stdout == f"gpunode|park|--yes|--stack|{STACK}|--|"
    named = run("Run", ACTION="resume", NODES=f"a,b {AWKWARD}").stdout
    assert named.split("|")[6:-1] == ["a", "b", *AWKWARD.split()]
    assert run("Run", ACTION="up").stdout.startswith("pulumi|up|--yes|")
    drift = run("Run", ACTION="drift", ALSO="exit 1")
    assert drift.returncode == 1 and "|--drift|" in (tmp_path / "summary").read_text()
    pair = ssh_keys.generate()
    secrets = {"SSH_PRIVATE_KEY": pair.private, "OPENSTACK_CLOUDS": "clouds: {}"}
    said = run("Run", ACTION="up", ALSO='ssh-add -L; cat "$OS_CLIENT_CONFIG_FILE"', **secrets)
    assert pair.public in said.stdout and "clouds: {}" in said.stdout and not said.stderr


class Comments(http.server.BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def do_GET(self):
        comments, path = self.server.comments, self.path.partition("?")[0]
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"] or 0)) or "{}")
        if self.command == "PATCH":
            assert "/repos/team/gpus/issues/comments/" in path
            comments[int(path.rpartition("/")[2])] |= body
        else:
            assert path.endswith("/repos/team/gpus/issues/7/comments")
            comments += [{"id": len(comments), "user": BOT, **body}] * (self.command == "POST")
        reply = json.dumps(comments).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply)

    do_POST = do_PATCH = do_GET


def test_one_comment_is_kept_up_to_date(run, tmp_path):
    server = http.server.HTTPServer(("127.0.0.1", 0), Comments)
    others = [
        {"id": 0, "user": {"login": "someone"}, "body": f"<!-- gpunode review of {STACK} -->"},
        {"id": 1, "user": BOT, "body": f"<!-- gpunode review of {STACK}-eu -->"},
    ]
    server.comments = json.loads(json.dumps(others))
    threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
    # gh speaks plain HTTP to this one name.
    env = {"GH_HOST": "github.localhost", "http_proxy": f"http://127.0.0.1:{server.server_port}"}
    env |= {"https_proxy": NOWHERE, "DO_NOT_TRACK": "1", "GH_NO_UPDATE_NOTIFIER": "1"}
    env |= {"GH_TOKEN": "token", "PULL": "7", "GITHUB_REPOSITORY": "team/gpus"}

    def comment():
        done = run("Comment", **env)
        assert done.returncode == 0, done.stderr
        *theirs, ours = server.comments
        assert theirs == others
        return ours["body"]

    try:
        for text in ("first", AWKWARD):
            run("Run", ACTION="review", ALSO="printenv TEXT", TEXT=text)
            assert comment().endswith(f"gpunode|review|--stack|{STACK}|{text}\n")
        (tmp_path / "review.md").unlink()
        assert "There is no review" in comment()
    finally:
        server.shutdown()
        server.server_close()
