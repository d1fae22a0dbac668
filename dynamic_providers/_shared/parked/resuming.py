"""Brings a node that was parked up to date with the stack file."""

from dynamic_providers._shared import planned, stack_config
from dynamic_providers._shared.resource_log import ResourceLog
from dynamic_providers._shared.run_state import this_run
from gpunode.common.errors import GpunodeError
from gpunode.common.params.custom import CustomSecrets
from gpunode.common.params.step import StepRequest
from gpunode.plan.steps import kinds
from gpunode.state.login import Connection


def _secrets(step: StepRequest) -> CustomSecrets:
    """Finds those that a user's `remove` needs, if the stack still has them. A node stores none."""
    wanted = kinds.CUSTOM.params_of(step).get("secrets", {}) if kinds.CUSTOM.matches(step) else {}
    if not wanted or not set(wanted.values()) <= set(known := stack_config.secrets()):
        return {}
    return {"env": {variable: known[name] for variable, name in wanted.items()}}


def catch_up(connection: Connection, names: list[str], row: ResourceLog) -> None:
    """Starts the node's services, and removes each step that is no longer among `names`."""
    from gpunode.remote import pool, steps  # late, like all that needs paramiko

    def report(stream: str, text: str) -> None:
        (row.warn if stream == "warning" else row.progress)(text)

    node = connection.owner["node"]
    for step in pool.client(connection).resume(names):
        is_stored = step["name"] in this_run().stored_steps.get(node, ())
        if is_stored and kinds.named(step["kind"]).is_used_by_clients:
            continue  # Pulumi deletes it later, and only if its successor has passed its test
        row.note(f"removing {step['name']}, which left the stack file")
        try:
            request = planned.with_outlines(node, step | {"secrets": _secrets(step)}, "remove")
            steps.run(connection, request, "remove", connection.patience(None), report)
            this_run().removed_steps.add((node, step["name"]))
        except GpunodeError as error:  # no resource is left whose failure could say so
            row.warn(f"{step['name']} is not removed, and the next resume tries again: {error}")
