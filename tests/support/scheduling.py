"""Which tests are quick, and the order in which the workers take all of them."""

import itertools

import pytest

_QUICK_STACK_TEST = "test_steps_run_in_order_once_and_are_undone"
_CONTROL_PLANES = 2  # each worker that needs one starts its own, which is costly


def _needs_openstack(item):
    """Fixtures that have a cloud as their parameter ask for the control plane only as they run."""
    params = item.callspec.params if hasattr(item, "callspec") else {}
    is_chosen = "openstack" in (params.get("kind"), params.get("cloud"))
    return is_chosen or "control_plane" in item.fixturenames


def _has_a_stack(item):
    return "stack" in item.fixturenames or item.path.parent.parent.name == "stacks"


def needs_a_virtual_machine(item):
    return item.path.parent.name == "vm"


def is_quick(item):
    is_slow = _has_a_stack(item) or "rig_image" in item.fixturenames
    is_slow |= item.get_closest_marker("slow") is not None
    return not is_slow or item.name == _QUICK_STACK_TEST


def arrange(items):
    """Long tests come first, so that no core idles at the end."""
    items.sort(key=lambda item: ("rig_image" not in item.fixturenames, not _has_a_stack(item)))
    for item, plane in zip(
        filter(_needs_openstack, items), itertools.cycle(range(_CONTROL_PLANES))
    ):
        item.add_marker(pytest.mark.xdist_group(f"openstack-{plane}"))
