"""Which tests are quick, and the order in which the workers take all of them."""

import collections
import itertools
import zlib

import pytest

_QUICK_ANYWAY = (
    "test_steps_run_in_order_once_and_are_undone",  # the one real stack
    "test_the_third_entry_serves_and_is_kept_when_the_first_is_back",
)
_SLOW_FIXTURES = {"rig_image", "lab"}  # hosts, and a local node with its sshd
_CONTROL_PLANES = 2  # each worker that needs one starts its own, which is costly


def _params(item):
    return item.callspec.params if hasattr(item, "callspec") else {}


def _needs_openstack(item):
    """Fixtures that have a cloud as their parameter ask for the control plane only as they run."""
    params = _params(item)
    is_chosen = "openstack" in (params.get("kind"), params.get("cloud"))
    return is_chosen or "control_plane" in item.fixturenames


def _has_a_stack(item):
    return "stack" in item.fixturenames or item.path.parent.parent.name == "stacks"


def needs_a_virtual_machine(item):
    return item.path.parent.name == "vm"


def _is_quick(item):
    is_slow = _has_a_stack(item) or not _SLOW_FIXTURES.isdisjoint(item.fixturenames)
    is_slow |= item.get_closest_marker("slow") is not None
    return not is_slow or item.name in _QUICK_ANYWAY


def quick(items):
    """A test that runs on several clouds keeps one of them, which follows from its name."""
    items, clouds = list(filter(_is_quick, items)), collections.defaultdict(set)
    for item in items:
        if cloud := _params(item).get("cloud"):
            clouds[item.function].add(cloud)

    def is_kept(item):
        if not (names := sorted(clouds[item.function])):
            return True
        return _params(item)["cloud"] == names[zlib.crc32(item.originalname.encode()) % len(names)]

    return list(filter(is_kept, items))


def arrange(items):
    """Long tests come first, so that no core idles at the end."""
    items.sort(key=lambda item: ("rig_image" not in item.fixturenames, not _has_a_stack(item)))
    for item, plane in zip(
        filter(_needs_openstack, items), itertools.cycle(range(_CONTROL_PLANES))
    ):
        item.add_marker(pytest.mark.xdist_group(f"openstack-{plane}"))
