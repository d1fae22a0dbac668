"""Starts the server at a login, and beside it the process that forks the steps' runners."""

from __future__ import annotations

from gpunode.node.job import spawner
from gpunode.node.rpc import own_code, server
from gpunode.node.rpc.loader import Bytecode


def main(archive: bytes, bytecode: Bytecode) -> None:
    own_code.archive, own_code.bytecode = archive, bytecode
    spawner.split_off()
    server.main()
