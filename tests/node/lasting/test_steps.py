"""The user's steps on a disk that is wiped, with the node's code in a temporary folder."""

import pytest

from gpunode.common import files
from gpunode.node.job.records import StepFiles
from gpunode.node.lasting import mount
from gpunode.node.steps import custom
from tests.support.steps import Node


@pytest.fixture
def node(tmp_path, monkeypatch):
    monkeypatch.setattr(mount, "SETTINGS", tmp_path / "settings.json")
    start(tmp_path, disk="first")
    return Node(tmp_path, monkeypatch)


def start(folder, disk):
    places = dict.fromkeys(["path", "node", "machine"], str(folder / "mount"))
    files.write_json(mount.SETTINGS, places | {"is_private": False, "disk": disk})


def up(node, name, step):
    """As if the plan had found that a stop undoes the step."""
    node.configure({name: step}).wanted[name]["context"]["is_wiped"] = True
    assert not node.apply(name)


def can_repeat_alone(node, name):
    step = node.state[name]
    return custom.can_repeat_alone(StepFiles(node.layout, step["name"]).job(step))


def test_a_wiped_step_runs_again_once_even_under_a_new_name(node, tmp_path):
    step = {"run": "echo ran >>log"}
    up(node, "old", step)
    assert (node.drift("old"), can_repeat_alone(node, "old")) == ([], False)
    start(tmp_path, disk="second")
    assert node.drift("old") == ["a stop has wiped its work"] and can_repeat_alone(node, "old")
    for _ in range(2):
        up(node, "new", step)
    assert (node.lines(), node.drift("new")) == (["ran", "ran"], [])


def test_a_step_whose_work_lasts_does_not_run_again(node, tmp_path):
    node.up({"lasts": "echo ran >>log"})
    up(node, "checked", {"run": "echo too >>log", "check": "grep too log"})
    start(tmp_path, disk="second")
    assert node.drift("lasts") == node.drift("checked") == []
    assert not node.apply("checked") and node.lines() == ["ran", "too"]


def test_a_remove_that_finds_its_work_wiped_does_not_hold_up_the_stack(node, tmp_path):
    up(node, "step", {"run": "touch file", "remove": "rm file"})
    (node.home / "file").unlink()
    start(tmp_path, disk="second")
    node.remove("step")
    assert "a stop had wiped its work" in node.warnings[0]


def test_a_private_upload_is_refused_where_all_could_read_it(node, tmp_path):
    (node.project / "key").write_text("secret")
    upload = {"from": "key", "to": str(target := tmp_path / "mount/key"), "mode": "600"}
    assert "every user could read" in node.configure({"key": {"upload": upload}}).apply("key")
    assert not target.exists()
    node.up({"key": {"upload": upload | {"mode": "644"}}})
    target.chmod(0o666)  # as such a volume shows it
    assert node.drift("key") == []
