"""The last release kept an upload's list of files in the state, and in the node's record."""

from tests.support import assets
from tests.upgrade.world import SAVED


def test_the_list_leaves_the_state_and_no_file_is_touched(stack, tmp_path):
    source, target = stack.folder / "app", stack.local("dev-0") / "home/app"
    (source / "lib").mkdir(parents=True)
    for name in ("lib/__init__.py", "only-in-the-list", "edited"):
        (source / name).write_text(name)
    steps = {"app": {"upload": {"from": "app", "to": "app"}, "remove": "echo removed >>log"}}
    stack.configure({"dev": {"machine": "local", "steps": steps}})
    assets.run("tar", "-xf", SAVED / "0.1.0.tar.gz", "-C", tmp_path)
    today, stack.environment = stack.environment, stack.environment | {"PYTHONPATH": str(tmp_path)}
    stack.up()
    stack.environment = today
    assert "only-in-the-list" in stack.pulumi("stack", "export")

    inodes = {path: path.stat().st_ino for path in target.rglob("*")}
    assert "dev-0/step.app" not in stack.up().changes
    assert "only-in-the-list" not in stack.pulumi("stack", "export")
    assert {path: path.stat().st_ino for path in target.rglob("*")} == inodes

    (target / "only-in-the-list").unlink()
    assert stack.up().changes == {"dev-0/step.app": "update"}
    assert (target / "only-in-the-list").exists()
    (target / "edited").write_text("by hand")
    stack.destroy()
    assert [path.name for path in target.iterdir()] == ["edited"]
    assert (target.parent / "log").read_text() == "removed\n"
