"""An upload is a digest in the state, and the node asks for the rest."""

import json
import os
import shutil
import sys

import pytest

from gpunode.common import files, listings
from gpunode.node.job import runner
from gpunode.node.job.records import StepFiles, request_fingerprint
from gpunode.node.rpc import transfer
from gpunode.plan import uploads
from gpunode.remote.errors import NodeError, Unreachable
from gpunode.remote.files import uploads as sending
from gpunode.spec.loading.problems import SpecError
from tests.support import assets
from tests.support.plans import params, plan
from tests.support.steps import Node

APP = {"upload": {"from": "app", "to": "srv/app"}}
FILES = {"main": b"code", "twin": b"code", "empty": b"", "lib/__init__.py": b"x", "lib/é b": b"y"}


def fill(folder, contents):
    for name, content in contents.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
        (folder / name).chmod(0o644)


def contents(folder):
    found = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in found}


@pytest.fixture
def node(tmp_path, monkeypatch):
    node = Node(tmp_path, monkeypatch)
    fill(node.project / "app", FILES)
    sending._sources.cache_clear()
    return node


def test_only_what_differs_is_sent_and_nothing_piles_up(node):
    more = {"big": os.urandom(2 * transfer.CHUNK + 1), "round": os.urandom(transfer.CHUNK)}
    fill(node.project / "app", more | {os.fsdecode(b"latin-\xe9"): b"z"})
    node.up({"app": APP})
    assert contents(node.home / "srv/app") == contents(node.project / "app")
    assert set(node.state["app"]["params"]["upload"]) == {"to", "digest", "count"}

    node.sent.clear()
    fill(node.project / "app", {"main": b"new"})
    node.up({"app": APP})
    node.up({"app": APP})
    assert node.sent == ["step.app/list", f"step.app/{files.checksum(node.project / 'app/main')}"]
    assert not contents(node.layout.inbox)
    assert len(contents(node.layout.steps / "step.app/lists")) == 1

    (node.home / "srv/app" / os.fsdecode(b"latin-\xe9")).unlink()
    assert node.drift("app") == [f"{node.home}/srv/app/latin-? is missing or was changed"]


def test_a_folder_is_read_once_for_all_nodes_and_steps(node, monkeypatch):
    read, checksum = [], files.checksum
    monkeypatch.setattr(files, "checksum", lambda path: read.append(path) or checksum(path))
    steps = {"app": APP, "copy": {"upload": {"from": "./app/", "to": "copy", "mode": "600"}}}
    groups = {name: {"machine": "local", "count": 3, "steps": steps} for name in "ab"}
    upload = params(plan(groups, node.project).nodes[-1], "step.app")["upload"]
    assert uploads.planned_listing("app", upload["digest"], None, node.project).keys() == {*FILES}
    assert len(read) == len(FILES)


def test_the_project_itself_can_be_uploaded_without_a_change_each_time(node):
    whole = {"all": {"upload": {"from": ".", "to": "all"}}}
    first, second = (node.configure(whole).wanted["all"]["params"] for _ in range(2))
    assert first == second and first["upload"]["count"] == len(FILES)


@pytest.mark.parametrize("size", [3, transfer.CHUNK + 1])
@pytest.mark.parametrize("change", ["edited", "deleted", "edited, and the list is lost"])
def test_a_file_that_changes_after_the_preview_is_not_sent(node, change, size):
    fill(node.project / "app", {"late": b"a" * size})
    node.configure({"app": APP})
    fill(node.project / "app", {"late": b"b" * size})
    if change == "deleted":
        (node.project / "app/late").unlink()
    if "lost" in change:
        shutil.rmtree(node.project / ".gpunode")
    with pytest.raises(NodeError, match=r"app(/late)? changed after the preview"):
        node.apply("app")
    assert not (node.home / "srv").exists()


@pytest.mark.parametrize("meanwhile", ["a file is added", "the list is lost"])
def test_what_was_previewed_is_sent(node, meanwhile):
    node.configure({"app": APP})
    if meanwhile == "a file is added":
        fill(node.project / "app", {".main.swp": b"an editor's"})
    else:
        shutil.rmtree(node.project / ".gpunode")
    assert not node.apply("app") and contents(node.home / "srv/app") == FILES


def test_a_lost_connection_does_not_start_the_sending_over(node, monkeypatch):
    step, calls = node.configure({"app": APP}).wanted["app"], []
    unsent = {f"step.app/{files.checksum(node.project / 'app' / name)}" for name in FILES}
    wanted = sorted(name.partition("/")[2] for name in unsent)

    class Flaky:
        def put_files(self, path, batch):
            calls.append(list(batch))
            if len(calls) == 2:
                raise Unreachable("lost")

    monkeypatch.setattr(sending, "_MOST_IN_A_CALL", 2)
    monkeypatch.chdir(node.project)
    with pytest.raises(Unreachable):
        sending.send(step, unsent, Flaky(), "inbox", print)
    sending.send(step, unsent, Flaky(), "inbox", print)
    assert calls == [wanted[:2], wanted[2:], wanted[2:]] and not unsent


def test_a_file_that_was_torn_in_the_inbox_is_sent_again(node):
    torn = files.checksum(node.project / "app/main")
    fill(node.layout.inbox / "step.app", {torn: b"co"})
    assert "was damaged" in node.configure({"app": APP}).apply("app")
    assert not (node.home / "srv/app/main").exists()
    assert not node.apply("app") and contents(node.home / "srv/app") == FILES


def test_a_failed_change_leaves_the_list_by_which_drift_is_found(node):
    node.up({"app": APP})
    fill(node.project / "app", {"main": b"new"})
    assert node.configure({"app": APP | {"check": "false"}}).apply("app")
    assert node.drift("app") == [f"{node.home}/srv/app/main is missing or was changed"]
    shutil.rmtree(node.layout.steps / "step.app/lists")
    assert node.drift("app") == ["the list of its files is missing"]


AS_FILE, AS_FOLDER = {"x": b"file"}, {"x/y": b"inside", "x/deep/z": b"deeper"}


def refill(node, contents):
    shutil.rmtree(node.project / "app")
    fill(node.project / "app", contents)


@pytest.mark.parametrize(("old", "new"), [(AS_FILE, AS_FOLDER), (AS_FOLDER, AS_FILE)])
def test_a_file_may_become_a_folder_and_a_folder_a_file(node, old, new):
    for wanted in (FILES | old, FILES | new, new, old):
        refill(node, wanted)
        node.up({"app": APP})
        assert contents(node.home / "srv/app") == wanted and not node.drift("app")
    node.destroy()
    assert not list(node.home.iterdir()) and not node.warnings


@pytest.mark.parametrize(
    ("old", "new", "own", "is_older", "told"),
    [
        (AS_FILE, AS_FOLDER, "x", True, "is there and is no folder; move it"),
        (AS_FILE, AS_FOLDER, "x", False, "is there and is no folder; move it"),
        (AS_FOLDER, AS_FILE, "x/own", False, "is there and is no plain file; move it"),
    ],
    ids=["replaced", "edited", "added"],
)
def test_the_users_own_file_does_not_give_way_to_that(node, old, new, own, is_older, told):
    target, mine = node.home / "srv/app", {own: b"mine"}
    fill(target, mine if is_older else {})
    refill(node, old)
    node.up({"app": APP})
    fill(target, {} if is_older else mine)
    refill(node, new)
    assert f"{target / 'x'} {told}" in str(node.configure({"app": APP}).apply("app"))
    assert contents(target) == mine
    (target / "x").rename(node.home / "moved")
    node.up({"app": APP})
    assert contents(target) == new


def test_an_upload_is_removed_though_a_file_has_taken_its_folders_place(node):
    node.up({"app": APP})
    shutil.rmtree(node.home / "srv/app/lib")
    fill(node.home / "srv/app", {"lib": b"mine"})
    node.destroy()
    assert contents(node.home) == {"srv/app/lib": b"mine"}


def test_reports_of_many_files_stay_short(node):
    many = {f"many/{number}": b"sent" for number in range(30)}
    fill(node.project / "app", many)
    node.up({"app": APP})
    fill(node.home / "srv/app", dict.fromkeys(many, b"edited"))
    assert node.drift("app")[10:] == ["20 more files are missing or were changed"]
    node.destroy()
    assert node.warnings[10:] == ["20 more files were changed on the node, so they stay"]
    assert contents(node.home / "srv/app") == dict.fromkeys(many, b"edited")


def test_a_script_runs_after_its_upload_and_again_when_that_changes(node):
    step = APP | {"run": "cat srv/app/main >>log; echo >>log", "remove": "cat srv/app/twin >>log"}
    node.up({"app": step})
    (node.home / "srv/app/twin").unlink()
    node.up({"renamed": step})
    assert node.lines() == ["code"]
    fill(node.project / "app", {"main": b"new"})
    node.up({"renamed": step})
    node.destroy()
    assert node.lines() == ["code", "new", "code"] and not (node.home / "srv").exists()


def test_an_upload_alone_does_not_make_a_scripts_remove_due(node):
    node.up({"app": APP | {"run": "touch ran", "check": "true", "remove": "touch removed"}})
    assert contents(node.home / "srv/app") == FILES
    node.destroy()
    assert not [*node.home.iterdir()]


def test_a_step_that_loses_its_upload_lets_go_of_the_files(node):
    node.up({"app": APP | {"run": "true"}})
    node.up({"app": "true"})
    assert not [*node.home.iterdir()]


def as_the_release_left_it(node):
    """Returns the step as that state has it. It made all but `main`, which was there before."""
    target = node.home / "srv/app"
    fill(target, FILES)
    listing = {name: {"sha256": files.checksum(target / name), "mode": "644"} for name in FILES}
    step = node.configure({"app": APP}).wanted["app"]
    step = step | {"params": {"upload": {"to": "srv/app", "files": listing}}}
    memory = {
        "acted": True,
        "action": files.fingerprint([{}, None, None, None, None]),
        "created": [str(target / name) for name in (*FILES, "lib") if name != "main"],
        "uploaded": {str(target / name): file["sha256"] for name, file in listing.items()},
    }
    stored = StepFiles(node.layout, "step.app")
    stored.save(step, fingerprint=request_fingerprint(step), result={}, memory=memory)
    return step


@pytest.mark.parametrize("then", ["up", "rename", "destroy", "resume without it"])
def test_the_first_releases_list_opens_without_a_change(node, then):
    old = as_the_release_left_it(node)
    node.state["app"] = old | {"params": listings.upgraded(json.loads(json.dumps(old["params"])))}
    assert node.state["app"] == node.wanted["app"] and node.drift("app") == []
    (node.home / "srv/app/twin").write_text("edited")
    assert node.drift("app") == [f"{node.home}/srv/app/twin is missing or was changed"]
    (node.home / "srv/app/twin").write_text("code")

    if then in ("up", "rename"):
        name = "app" if then == "up" else "other"
        node.up({name: APP})
        assert node.sent == ([] if then == "up" else ["step.other/list"])
        assert node.drift(name) == [] and contents(node.home / "srv/app") == FILES
    if then == "resume without it":  # the node's own record is then all that is known of it
        stored = StepFiles(node.layout, "step.app")
        step = stored.recorded_request()
        assert runner._outcome(stored, step, "remove", stored.job(step)) == {"result": {}}
    else:
        node.destroy()
    assert contents(node.home) == {"srv/app/main": b"code"} and not node.warnings


def test_the_digest_is_a_stored_format():
    listing = {"b/é": {"sha256": "0" * 64, "mode": "644"}, "a": {"mode": "755", "sha256": "f" * 64}}
    assert listings.digest_of(listing)[:16] == "7078d134b5efae53"


def test_the_digest_does_not_depend_on_the_locale(node):
    digest = node.configure({"app": APP}).wanted["app"]["params"]["upload"]["digest"]
    shutil.rmtree(node.project / ".gpunode")
    script = (
        "from pathlib import Path; from gpunode.remote.files.uploads import Source;"
        f"source = Source('app', '{digest}', None, Path.cwd());"
        f"print(*source.chunks('{files.checksum(node.project / 'app/lib/é b')}'))"
    )
    plain = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    assert assets.run(sys.executable, "-c", script, cwd=node.project, env=plain).strip() == "b'y'"


def test_a_huge_folder_is_refused_before_it_is_read_or_walked_to_its_end(node, monkeypatch):
    walked, scandir = [], os.scandir
    monkeypatch.setattr(uploads, "MOST_FILES", 2)
    monkeypatch.setattr(files, "checksum", pytest.fail)
    monkeypatch.setattr(os, "scandir", lambda path: walked.append(path) or scandir(path))
    with pytest.raises(SpecError, match=r"steps.app.upload.from: .* more than 2 files; .* archive"):
        plan({"g": {"machine": "local", "count": 3, "steps": {"app": APP}}}, node.project)
    assert walked == [node.project / "app"]


def test_a_pipe_is_refused_as_a_source_and_passed_over_in_a_folder(node):
    os.mkfifo(node.project / "app/pipe")
    (node.project / "app/loop").symlink_to("loop")
    assert node.configure({"app": APP}).wanted["app"]["params"]["upload"]["count"] == len(FILES)
    with pytest.raises(SpecError, match="neither a file nor a folder"):
        node.configure({"app": {"upload": {"from": "app/pipe", "to": "x"}}})
