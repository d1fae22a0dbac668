"""The router's Prometheus metrics."""

from collections.abc import Iterable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

from gpunode.router.nodes.replica import Replica

_WAITS = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600)


class Metrics:
    """No label takes a caller's own text, so callers cannot make the series grow."""

    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()
        whose = ["client", "model", "node"]

        def counter(name: str, text: str, labels: list[str]) -> Counter:
            return Counter(f"gpunode_router_{name}", text, labels, registry=registry)

        def gauge(name: str, text: str, labels: list[str]) -> Gauge:
            return Gauge(f"gpunode_router_{name}", text, labels, registry=registry)

        self._requests = counter("requests", "Requests that have ended.", [*whose, "status"])
        self._tokens = counter("tokens", "Tokens that were used.", [*whose, "kind"])
        self.refusals = counter("refusals", "Requests that went to no node.", ["client", "code"])
        self.retries = counter("retries", "Requests that a node failed.", ["model", "node"])
        self.held = gauge("held_requests", "Requests that wait for a node.", ["client", "model"])
        self._running = gauge("running_requests", "Requests at an engine.", ["node", "engine"])
        self._ready = gauge("replica_ready", "Whether an engine answers.", ["node", "engine"])
        self.first_byte = Histogram(
            "gpunode_router_first_byte_seconds",
            "The time from a request to the first byte of its answer.",
            ["model", "node"],
            buckets=_WAITS,
            registry=registry,
        )

    def count_request(self, client: str, model: str, node: str, status: int) -> None:
        self._requests.labels(client, model, node, status).inc()

    def count_tokens(self, client: str, model: str, node: str, tokens: tuple[int, int]) -> None:
        for kind, count in zip(("input", "output"), tokens, strict=True):
            self._tokens.labels(client, model, node, kind).inc(count)

    def held_now(self) -> int:
        return int(sum(sample.value for held in self.held.collect() for sample in held.samples))

    def text(self, replicas: Iterable[Replica]) -> bytes:
        self._running.clear()
        self._ready.clear()
        for replica in replicas:
            labels = (replica.node, replica.entry["engine"])
            self._running.labels(*labels).inc(replica.running)
            self._ready.labels(*labels).inc(replica.state == "ready")
        return generate_latest(self._registry)
