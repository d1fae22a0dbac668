"""Today's code meets the stacks of earlier releases, with a node on every kind of machine."""

import json
import re

import pytest

from tests.upgrade import clouds, openstack
from tests.upgrade.world import SAVED, World, translated

RELEASES = pytest.mark.parametrize("path", sorted(SAVED.glob("*.json")), ids=lambda path: path.stem)


def restore(world, path):
    saved = json.loads(path.read_text())
    world.load(saved["state"])
    saved = translated(saved | {"state": world.export("--show-secrets")}, world.words)
    names = {r["urn"].rpartition("::")[2] for r in saved["state"]["deployment"]["resources"]}
    words = clouds.restore(world, saved["clouds"])
    words |= openstack.restore(world.openstack, saved["openstack"], names)
    for node, folder in world.node_folders.items():
        for name, content in saved["records"][node].items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(json.dumps(content))
    (world.stack.local("local-0") / "home").mkdir()
    world.load(translated(saved["state"], words))
    world.stack.configure(**saved["keys"])
    return saved


@RELEASES
def test_nothing_is_replaced_and_all_is_destroyed(path, tmp_path, hosts, control_plane):
    with World(tmp_path, hosts, control_plane, boots=False) as world:
        stack, rented = world.stack, world.clouds
        saved = restore(world, path)
        known = stack.resources()
        assert all(getattr(world, name).machines() for name in (*saved["clouds"], "openstack"))

        preview = stack.preview()
        # A later release may add resources, and update any. One that it lost would be made anew.
        changes = {n: op for n, op in preview.changes.items() if n in known and op != "update"}
        assert changes == preview.plugin_changes == {}, preview.text
        # A new round would rent for a node that has its machine.
        assert not [name for name in preview.changes if "/choice" in name], preview.text
        said = preview.text.replace("; its disk is lost", "")  # that describes `then: destroy`
        assert not re.search("is lost|is gone|is its double|: no price is known", said)

        stack.destroy()
        assert stack.resources() == set()
        assert [cloud.leftovers() for cloud in rented] == [[]] * len(rented)
        assert not any(folder.exists() for folder in world.node_folders.values())
        assert (world.host.root / "home/admin/removed").exists()
