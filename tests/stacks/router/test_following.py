"""A running router or tunnel keeps reading its own stack, whatever that is called by then."""

from gpunode.control import following
from gpunode.control.project import Project


def test_a_key_that_is_revoked_after_a_stack_rename_is_seen_to_go(stack, monkeypatch):
    stack.configure({"dev": {"machine": "local"}}, router={}, clients=["ann", "bob"]).up()
    for name, value in stack.environment.items():
        monkeypatch.setenv(name, value)
    follower = following.of_state(Project(None, stack.folder), lambda state: {*state.api_keys})
    assert follower.current == {"ann", "bob"}

    stack.pulumi("stack", "rename", "other")
    stack.name = "other"
    stack.configure(clients=["ann"]).up()
    stack.pulumi("stack", "init", "test-2")  # which also selects it
    assert follower.refresh() and follower.current == {"ann"}
