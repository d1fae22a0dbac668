"""Calls one node's watchdog, through an SSH connection of its own."""

import asyncio
from collections.abc import Mapping
from typing import cast

import aiohttp

from gpunode.common.errors import GpunodeError
from gpunode.common.scaling import leases
from gpunode.remote.tunnel import Tunnel
from gpunode.state.login import Login

_LOGIN_SECONDS = 10


class Watchdog:
    def __init__(
        self, session: aiohttp.ClientSession, login: Mapping[str, object] | None, port: int
    ) -> None:
        self._session, self._port = session, port
        self._tunnel: Tunnel | None = None
        if login:
            self._tunnel = Tunnel(Login.model_validate(login), port, 0, lambda text: None)
            self._tunnel.__enter__()

    async def _local_port(self) -> int:
        if not (tunnel := self._tunnel):
            return self._port
        for _ in range(20 * _LOGIN_SECONDS):
            if tunnel.is_open:
                return tunnel.local_port
            if tunnel.problem:
                break
            await asyncio.sleep(0.05)
        raise GpunodeError(tunnel.problem or "its SSH connection is not open")

    async def ask(self, path: str, key: str, ask: leases.Ask, seconds: float) -> leases.Standing:
        try:
            async with self._session.post(
                f"http://127.0.0.1:{await self._local_port()}{path}",
                json=ask,
                headers={"Authorization": f"Bearer {key}"},
                timeout=aiohttp.ClientTimeout(total=seconds),
                allow_redirects=False,
            ) as answer:
                if answer.status != 200:
                    raise GpunodeError(f"its watchdog answers with HTTP {answer.status}")
                return cast(leases.Standing, await answer.json(content_type=None))
        except (aiohttp.ClientError, OSError, ValueError):
            raise GpunodeError("its watchdog does not answer") from None

    async def close(self) -> None:
        if self._tunnel:
            await asyncio.to_thread(self._tunnel.__exit__, None, None, None)
