import json
import os
import subprocess
import sys
from importlib import metadata

import pytest
import yaml

from gpunode.cli import init, installation
from gpunode.common.errors import GpunodeError
from gpunode.spec.providers import registry
from tests.support import assets
from tests.support.plans import plan
from tests.support.stacks import AWKWARD, REPOSITORY
from tools import reference


def read(path):
    return yaml.safe_load(path.read_text())


@pytest.fixture
def without_venv(monkeypatch):
    monkeypatch.setattr(installation, "lend_packages", lambda folder: None)


@pytest.mark.parametrize("provider", registry.provider_names())
def test_each_stack_file_can_be_planned_under_ci(tmp_path, provider, without_venv):
    init.write_project(tmp_path, provider.upper())
    keys = read(tmp_path / "Pulumi.dev.yaml")["config"]
    keys = {key.removeprefix("gpunode:"): value for key, value in keys.items()}
    [node] = plan(**keys, environment={"CI": "true"}).nodes
    assert node.provider == provider and node.endpoints
    assert bool(node.parking.limits) == bool(node.rental and node.rental.bills)


@pytest.mark.parametrize("provider", ["lambda", "runpod"])
def test_the_first_steps_name_the_clouds_key(tmp_path, provider, without_venv, capsys):
    init.write_project(tmp_path, provider)
    assert f"pulumi config set --secret gpunode:{provider}_api_key\n" in capsys.readouterr().out


def test_there_is_a_stack_file_for_each_provider():
    kinds = reference.editor_schema()["$defs"].values()
    named = {
        kind["properties"]["provider"].get("const")
        for kind in kinds
        if "provider" in kind.get("properties", {})
    }
    assert named == set(registry.provider_names())


def test_a_new_project_is_the_checkouts_with_the_demos_stack(tmp_path):
    folder = tmp_path / AWKWARD.replace("/", "")
    init.write_project(folder, "local")
    assert read(folder / "Pulumi.dev.yaml") == read(REPOSITORY / "Pulumi.dev.yaml")
    name = "it-s-touch-pwned-id-100-h-env.HOME-a"
    assert read(folder / "Pulumi.yaml") == read(REPOSITORY / "Pulumi.yaml") | {"name": name}
    for same in ("__main__.py", ".gitattributes"):
        assert (folder / same).read_bytes() == (REPOSITORY / same).read_bytes()
    assets.run(folder / ".venv/bin/python", "-c", "import gpunode, pydantic, pip", cwd=folder)


def test_a_python_that_cannot_have_pip_is_refused_and_can_try_again(tmp_path, monkeypatch):
    for name in ("pip", "ensurepip"):  # as in uv's environment on Debian's Python
        (tmp_path / f"{name}.py").write_text("raise ModuleNotFoundError")
    with monkeypatch.context() as patch, pytest.raises(GpunodeError, match="python3-venv"):
        patch.setenv("PYTHONPATH", str(tmp_path))
        init.write_project(tmp_path / "new", "local")
    assert not os.listdir(tmp_path / "new")


def test_nothing_is_overwritten(tmp_path, capsys):
    (tmp_path / ".venv").mkdir()
    for name in ("__main__.py", ".gitignore"):
        (tmp_path / name).write_text("mine")
    with pytest.raises(GpunodeError, match=r"already has __main__\.py; choose another folder"):
        init.write_project(tmp_path, "local")
    assert sorted(os.listdir(tmp_path)) == [".gitignore", ".venv", "__main__.py"]
    (tmp_path / "__main__.py").unlink()
    init.write_project(tmp_path, "Vast.ai")
    assert (tmp_path / ".gitignore").read_text() == "mine" and not os.listdir(tmp_path / ".venv")
    assert "/.gpunode/" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "said"),
    [(["new", "--provider", "hyperstak"], "did you mean hyperstack?"), (["file/x"], "cannot be")],
)
def test_bad_input_gets_one_line(tmp_path, arguments, said):
    (tmp_path / "file").touch()
    command = [sys.executable, "-m", "gpunode.cli", "init", *arguments]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1 and said in done.stderr and done.stderr.count("\n") == 1
    assert os.listdir(tmp_path) == ["file"]


@pytest.mark.parametrize(
    ("origin", "lines"),
    [
        (
            {"url": "https://ada:pw@git.test/g", "vcs_info": {"vcs": "git", "commit_id": "abc"}},
            ["gpunode @ git+https://git.test/g@abc"],
        ),
        (
            {"url": "ssh://git@git.test/g", "vcs_info": {"vcs": "git", "commit_id": "abc"}},
            ["gpunode @ git+ssh://git@git.test/g@abc"],
        ),
        ({"url": "https://files.test/g.whl?token=t"}, ["gpunode @ https://files.test/g.whl"]),
        ({}, []),
    ],
)
def test_the_requirement_is_where_gpunode_came_from(
    tmp_path, monkeypatch, without_venv, origin, lines
):
    monkeypatch.setattr(metadata.PathDistribution, "read_text", lambda *_: json.dumps(origin))
    init.write_project(tmp_path, "local")
    written = (tmp_path / "requirements.txt").read_text().splitlines()
    assert [line for line in written if not line.startswith("#")] == lines
