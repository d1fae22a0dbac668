"""`gpunode doctor` prints what the preflight finds on each node of the stack file."""

import dataclasses
import json

import typer

from gpunode.cli.options import AsJson, Nodes, Stack, read_state


def command(nodes: Nodes = None, as_json: AsJson = False, stack: Stack = None) -> None:
    """Run the preflight on the stack file's nodes. It changes nothing.

    The exit status is 1 if a check fails.
    """
    from gpunode.control import present
    from gpunode.control.nodes import doctor

    state = read_state(stack)
    rented = [node for node in state.nodes.values() if node.claim]
    diagnosis = doctor.examine_nodes(present.look(state, rented), nodes or [])
    if as_json:
        print(json.dumps(diagnosis.findings, default=dataclasses.asdict, indent=2))
    else:
        for warning in diagnosis.warnings:
            print(f"warn  {warning}")
        for name, findings in diagnosis.findings.items():
            print("\n".join([name, *(f"  {found.level:<4}  {found}" for found in findings)]))
    raise typer.Exit(0 if diagnosis.has_passed else 1)
