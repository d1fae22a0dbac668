"""The router's routes. It checks key, route, model and quota before any node is called."""

import asyncio
import contextlib
import hashlib
import math
from collections.abc import Awaitable, Callable

from aiohttp import web
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from gpunode.common.models.ollama_names import plain_name
from gpunode.common.params.router import ROUTER_CLIENT, STATUS_CLIENT
from gpunode.common.scaling.interval_store import IntervalStore
from gpunode.router.api import body
from gpunode.router.api.buffers import Buffer
from gpunode.router.api.dialects import Dialect, dialect_of
from gpunode.router.api.errors import Refusal
from gpunode.router.api.reply import refusal_response
from gpunode.router.clients import Caller, offered_keys
from gpunode.router.nodes.pool import Wanted
from gpunode.router.nodes.replica import BROKEN, PROBE_SECONDS, Replica
from gpunode.router.parts import Parts
from gpunode.router.relay import Relay
from gpunode.router.usage import Row, Usage

_EPOCH = "1970-01-01T00:00:00Z"  # clients demand a date, and the engines know none
_LONGEST_NAME = 200  # of an unknown model, as far as an error repeats it

Handler = Callable[[web.Request, Caller], Awaitable[web.StreamResponse]]


def _described(model: str) -> dict[str, object]:
    """Describes a model with the fields of both OpenAI's and Anthropic's lists."""
    openai = {"id": model, "object": "model", "created": 0, "owned_by": "gpunode"}
    return openai | {"type": "model", "display_name": model, "created_at": _EPOCH}


def _expect_operator(caller: Caller) -> None:
    if caller.name != ROUTER_CLIENT:
        raise Refusal(403, "forbidden", "only the stack's operator can read this")


class App:
    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        self.application = web.Application()
        self.application.on_response_prepare.append(self._allow_origin)
        self.application.add_routes(
            [
                web.get("/", self._health),
                web.get("/healthz", self._health),
                web.options("/{path:.*}", self._preflight),
                web.get("/v1/models", self._keyed(self._models)),
                web.get("/models", self._keyed(self._models)),
                web.get("/v1/models/{name:.+}", self._keyed(self._model)),
                web.get("/api/tags", self._keyed(self._tags)),
                web.get("/api/ps", self._keyed(self._loaded)),
                web.get("/metrics", self._keyed(self._metrics)),
                web.get("/_router/status", self._keyed(self._status)),
                web.get("/_router/usage", self._keyed(self._usage)),
                web.get("/_router/intervals", self._keyed(self._intervals)),
                web.route("*", r"/{path:[\s\S]*}", self._keyed(self._forward)),
            ]
        )

    def _keyed(self, handler: Handler) -> Callable[[web.Request], Awaitable[web.StreamResponse]]:
        async def handle(request: web.Request) -> web.StreamResponse:
            name = ""
            try:
                caller = await self._parts.identify(offered_keys(request.headers))
                name = caller.name
                return await handler(request, caller)
            except Refusal as refusal:
                self._parts.metrics.refusals.labels(name, refusal.code).inc()
                return refusal_response(dialect_of(request.path, request.headers), refusal)

        return handle

    def _is_allowed(self, request: web.Request) -> bool:
        origin, allowed = request.headers.get("Origin", ""), self._parts.table["cors"]
        return bool(origin) and origin.isascii() and (origin in allowed or "*" in allowed)

    async def _allow_origin(self, request: web.Request, response: web.StreamResponse) -> None:
        response.headers["Server"] = "gpunode"  # in place of Python's and aiohttp's versions
        response.headers["Vary"] = "Origin"
        if self._is_allowed(request):
            response.headers["Access-Control-Allow-Origin"] = request.headers["Origin"]
            response.headers["Access-Control-Expose-Headers"] = "Retry-After"

    async def _preflight(self, request: web.Request) -> web.Response:
        asked = request.headers.get("Access-Control-Request-Headers", "")
        if not (self._is_allowed(request) and asked.isascii()):
            refusal = Refusal(403, "forbidden", "this origin is not in access.cors")
            return refusal_response(Dialect.OTHER, refusal)
        headers = {
            "Access-Control-Allow-Methods": "GET, HEAD, POST, PUT, PATCH, DELETE",
            "Access-Control-Allow-Headers": asked,
            "Access-Control-Allow-Private-Network": "true",
            "Access-Control-Max-Age": "600",
        }
        return web.Response(status=204, headers=headers)

    async def _health(self, request: web.Request) -> web.Response:
        return web.Response(text="ok")

    def _usable(self, caller: Caller, method: str = "", path: str = "") -> list[str]:
        return [name for name in self._parts.pool.models(method, path) if caller.may_use(name)]

    async def _models(self, request: web.Request, caller: Caller) -> web.Response:
        names = self._usable(caller)
        page = {"first_id": min(names, default=None), "last_id": max(names, default=None)}
        data = [_described(name) for name in names]
        return web.json_response({"object": "list", "data": data, "has_more": False, **page})

    async def _model(self, request: web.Request, caller: Caller) -> web.Response:
        return web.json_response(_described(await self._known(request.match_info["name"], caller)))

    async def _tags(self, request: web.Request, caller: Caller) -> web.Response:
        def described(name: str) -> dict[str, object]:
            digest = hashlib.sha256(name.encode()).hexdigest()  # clients use it as an id
            known = {"name": name, "model": name, "digest": digest}
            return known | {"modified_at": _EPOCH, "size": 0, "details": {}}

        names = self._usable(caller, "GET", "/api/tags")
        return web.json_response({"models": [described(name) for name in names]})

    async def _loaded(self, request: web.Request, caller: Caller) -> web.Response:
        """Merges the lists of the models that the Ollama engines have in memory."""

        async def of(replica: Replica) -> list[dict[str, object]]:
            key = caller.key if replica.passes_keys_on else replica.key
            with contextlib.suppress(*BROKEN, ValueError, KeyError):
                async with (
                    asyncio.timeout(PROBE_SECONDS),
                    replica.request("GET", "/api/ps", {"Authorization": f"Bearer {key}"}) as answer,
                ):
                    return list((await answer.json())["models"] or ())
            return []

        found = self._parts.pool.candidates(Wanted("GET", "/api/ps", None))
        lists = await asyncio.gather(*(of(r) for r in found if r.state == "ready"))
        merged = {str(model.get("name")): model for models in lists for model in models}
        return web.json_response({"models": [m for n, m in merged.items() if caller.may_use(n)]})

    async def _metrics(self, request: web.Request, caller: Caller) -> web.Response:
        if caller.limits:
            raise Refusal(403, "forbidden", "only a client without limits can read the metrics")
        text = self._parts.metrics.text(self._parts.pool.replicas)
        return web.Response(body=text, headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})

    async def _status(self, request: web.Request, caller: Caller) -> web.Response:
        if caller.name != STATUS_CLIENT:
            _expect_operator(caller)
        if "cached" not in request.query:
            await self._parts.read_now()
        replicas = [
            {"node": r.node, "engine": r.entry["engine"], "running": r.running}
            | {"state": r.state, "reason": r.reason}
            for r in self._parts.pool.replicas
        ]
        scaler = self._parts.scaler
        load = {"held": self._parts.metrics.held_now(), "pools": scaler.status()}
        return web.json_response({"table": self._parts.digest, "replicas": replicas, **load})

    async def _intervals(self, request: web.Request, caller: Caller) -> web.Response:
        _expect_operator(caller)
        store = IntervalStore(self._parts.usage.path.parent)
        return web.json_response(await asyncio.to_thread(store.read))

    async def _usage(self, request: web.Request, caller: Caller) -> web.Response:
        try:
            since = float(request.query.get("since", 0))
        except ValueError:
            since = math.nan
        if not math.isfinite(since):
            raise Refusal(400, "invalid_request", "since must be the seconds since 1970")

        def rows() -> list[Row]:
            with contextlib.closing(Usage(self._parts.usage.path)) as usage:
                return usage.rows(since, None if caller.name == ROUTER_CLIENT else caller.name)

        return web.json_response(await asyncio.to_thread(rows))  # a year's sums take a while

    async def _known(self, model: str, caller: Caller) -> str:
        """Returns the model's name as the stack spells it, or refuses the request."""
        pool, plain = self._parts.pool, plain_name(model)
        if plain not in pool.by_model():
            await self._parts.read_now()  # an `up` may have just added it
            await pool.probe_now()
        if plain not in pool.by_model():
            usable, shown = self._usable(caller), model[:_LONGEST_NAME]
            listed = f"the models are: {', '.join(usable)}" if usable else "none is served"
            raise Refusal(404, "model_not_found", f"there is no model {shown}; {listed}")
        if not caller.may_use(model):
            listed = ", ".join(self._usable(caller)) or "none that is served"
            raise Refusal(403, "model_not_allowed", f"{caller.name} can use only: {listed}")
        return next(iter(pool.by_model()[plain].values()))

    async def _model_for(self, request: web.Request, asked: str | None, caller: Caller) -> str:
        method, path = request.method, request.rel_url.raw_path
        if not asked:  # llama.cpp's own clients name none
            if len(usable := self._usable(caller, method, path)) == 1:
                return usable[0]
            raise Refusal(400, "invalid_request", f"model must be one of: {', '.join(usable)}")
        model = await self._known(asked, caller)
        if not self._parts.pool.candidates(Wanted(method, path, plain_name(model))):
            others = ", ".join(self._usable(caller, method, path)) or "none"
            text = f"the engine of {model} has no {method} {path}; the models that do: {others}"
            raise Refusal(404, "route_not_found", text)
        return model

    async def _forward(self, request: web.Request, caller: Caller) -> web.StreamResponse:
        parts, method, path = self._parts, request.method, request.rel_url.raw_path
        dialect = dialect_of(request.path, request.headers)
        if not parts.pool.candidates(Wanted(method, path, None)):
            text = "no engine of the stack has this route, and it is not in access.routes"
            raise Refusal(403, "forbidden", text)
        has_body = method in ("POST", "PUT", "PATCH")
        # Such a route may take a model in its path or query, where we would not see it.
        if "models" in caller.limits and not has_body and path != "/api/version":
            raise Refusal(403, "forbidden", f"{caller.name} can only use routes that name a model")
        with parts.clients.admitted(caller), Buffer(parts.budget) as buffer:
            parsed, model = None, ""
            if has_body:
                await body.receive(request, buffer)
                parsed = body.Body(buffer.data, request.path, dialect)
                model = await self._model_for(request, parsed.model, caller)

            def release() -> None:
                buffer.release()
                if parsed:
                    parsed.release()

            wanted = Wanted(method, path, plain_name(model) if model else None)
            relay = Relay(parts, request, dialect, caller, wanted, parsed, model, release)
            return await relay.run()
