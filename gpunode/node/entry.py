"""What a login starts on the node: the agent, and beside it the parent of its runners."""

from __future__ import annotations

from gpunode.node import agent, spawner


def main(archive: bytes) -> None:
    spawner.split_off()
    agent.main(archive)
