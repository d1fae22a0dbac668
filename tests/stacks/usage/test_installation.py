"""gpunode as a user gets it: installed elsewhere, in a new project, with another stack beside."""

import contextlib
import copy
import json
import os
import secrets
import shutil
import sys
import zipfile

import pytest

from gpunode.common.params.router import REQUIREMENTS
from tests.support import assets, programs
from tests.support.stacks import PROJECT, REPOSITORY, Stack, answer

QUESTION = ["--temperature", "0", "--max-tokens", "16", "What is the capital of France?"]


def committed_copy(folder):
    """The work tree as it is, so that a test sees changes that are not committed yet."""
    listed = assets.run("git", "ls-files", "-zco", "--exclude-standard", cwd=REPOSITORY)
    for name in filter(None, listed.split("\0")):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(REPOSITORY / name, folder / name)
    author = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
    for command in (["init", "-q"], ["add", "-A"], [*author, "commit", "-qm", "test"]):
        assets.run("git", *command, cwd=folder)
    return folder


def wheel_of(source):
    assets.run("uv", "build", "-q", "--wheel", source, "-o", source.parent / "dist")
    [wheel] = (source.parent / "dist").glob("*.whl")
    return wheel


@contextlib.contextmanager
def new_project(folder, downloads, requirement, installer):
    """Returns once `pulumi up` has run in it, with no path that leads to the checkout."""
    tools = folder / "tools"
    assets.run(sys.executable, "-m", "venv", "--without-pip", tools)
    assets.run(*installer(tools / "bin/python"), "-c", REPOSITORY / "requirements.txt", requirement)
    downloads.add_makers()
    downloads.add_repository(
        assets.CHAT_REPOSITORY, assets.repository_files(assets.CHAT_REPOSITORY)
    )
    with Stack(folder / "scratch", downloads.environment) as scratch:
        others = [p for p in os.environ["PATH"].split(":") if not p.startswith(sys.prefix)]
        scratch.environment["PATH"] = ":".join([str(tools / "bin"), *others])
        scratch.environment.pop("PYTHONPATH", None)
        project = folder / "my projects" / PROJECT
        assert "pulumi up" in scratch.gpunode("init", project, "--provider", "local")
        stack = copy.copy(scratch)
        stack.folder, stack.name = project, "dev"
        stack.environment = scratch.environment | {"PULUMI_BACKEND_URL": project.as_uri()}
        with stack:
            stack.pulumi("stack", "init", "dev")
            stack.up()
            yield stack


def with_pip(python):
    return [sys.executable, "-m", "pip", "--python", python, "install", "-q", "--no-compile"]


def with_uv(python):
    return ["uv", "pip", "install", "-q", "--python", python]


@pytest.fixture
def source(tmp_path):
    return committed_copy(tmp_path / "source")


def test_a_git_url_gives_a_project_that_answers(source, tmp_path, downloads):
    url = f"git+{source.as_uri()}"
    with new_project(tmp_path, downloads, url, with_pip) as stack:
        commit = assets.run("git", "rev-parse", "HEAD", cwd=source).strip()
        shutil.rmtree(source)
        assert "Paris" in stack.gpunode("chat", *QUESTION)
        assert (stack.folder / "requirements.txt").read_text() == f"gpunode @ {url}@{commit}\n"
        assert "# its node is dev-0" in (stack.folder / "Pulumi.dev.yaml").read_text()


def test_a_wheel_gives_a_project_that_answers_through_litellm(source, tmp_path, downloads):
    wheel = wheel_of(source)
    assert zipfile.Path(wheel, REQUIREMENTS).is_file()
    shutil.rmtree(source)
    with new_project(tmp_path, downloads, wheel, with_uv) as stack:
        assert "Paris" in stack.gpunode("chat", *QUESTION)
        named = (stack.folder / "requirements.txt").read_text().strip()
        assert (stack.folder / named).read_bytes() == wheel.read_bytes()

        # Where the example looks for an environment, this project has its own.
        gateway = stack.folder / "examples" / "litellm"
        shutil.copytree(REPOSITORY / "examples" / "litellm", gateway)

        def in_gateway(*arguments):
            return stack.pulumi("--cwd", gateway, *arguments)

        in_gateway("stack", "init", "gateway")
        in_gateway("config", "set", "source", f"organization/{PROJECT}/dev")
        said = in_gateway("up", "--yes", "--skip-preview")
        key = json.loads(in_gateway("stack", "output", "--json", "--show-secrets"))["api_key"]
        assert key not in said + (gateway / "litellm.yaml").read_text()
        keys = {"GPUNODE_API_KEY": key, "LITELLM_MASTER_KEY": f"sk-{secrets.token_hex(32)}"}
        with programs.litellm(gateway / "litellm.yaml", **keys) as url:
            assert "Paris" in answer(url, keys["LITELLM_MASTER_KEY"], "smol")
