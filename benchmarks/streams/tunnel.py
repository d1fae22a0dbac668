"""Many streams through `gpunode tunnel`, and through `ssh -L`, to the same sshd."""

import statistics
from collections.abc import Iterator

from benchmarks.figures import Figure
from benchmarks.lab import Lab, expect
from benchmarks.streams import load, servers, stand_in
from gpunode.control import profile
from gpunode.control.endpoints import Endpoint
from gpunode.node.serving import loopback
from gpunode.plan.nodes import endpoint_url
from gpunode.state.login import Login
from tests.support.machines.sshd import Sshd, make_key

_AT_ONCE = 200
_ROUNDS = 3
_OURS, _THEIRS = "gpunode tunnel", "ssh -L"


def _by_gpunode(lab: Lab, sshd: Sshd, behind: servers.Server) -> servers.Server:
    port, key = loopback.free_port(), (lab.folder / "key").read_text()
    endpoint = Endpoint(
        node="bench-0",
        group="bench",
        engine="llamacpp",
        access="tunnel",
        url=endpoint_url(port),
        models=[stand_in.MODEL],
        port=behind.port,
        local_port=port,
        login=Login(address=sshd.address, private_key=key, host_key=sshd.host_keys["ed25519"]),
    )
    own = profile.Profile(stack="bench", client="ann", api_key=load.KEY, endpoints=[endpoint])
    (lab.folder / profile.FILE).write_text(own.model_dump_json())
    return servers.start(lab, port, ["gpunode", "tunnel", "--profile", lab.folder])


def _by_ssh(lab: Lab, sshd: Sshd, behind: servers.Server) -> servers.Server:
    port, known = loopback.free_port(), lab.folder / "known_hosts"
    known.write_text(f"[127.0.0.1]:{sshd.port} {sshd.host_keys['ed25519']}\n")
    options = ["-F", "none", "-i", lab.folder / "key", "-o", f"UserKnownHostsFile={known}"]
    forward = ["-N", "-L", f"127.0.0.1:{port}:127.0.0.1:{behind.port}"]
    return servers.start(lab, port, ["ssh", *options, *forward, f"ssh://{sshd.address}"])


def run(lab: Lab) -> Iterator[Figure]:
    engine = servers.engine(lab)
    caddy = servers.caddy(lab, engine)
    sshd = lab.cleanup.enter_context(Sshd(lab.folder / "sshd", make_key(lab.folder / "key")))
    sides = {_OURS: _by_gpunode(lab, sshd, caddy), _THEIRS: _by_ssh(lab, sshd, caddy)}

    def seconds(name: str) -> float:
        processes = {name: sides[name].pid, "Caddy": caddy.pid, "the stand-in": engine.pid}
        result = load.run(name, sides[name].port, _AT_ONCE, 1, processes)
        expect(not result.lost, f"{name} lost {result.lost} streams")
        return result.seconds

    load.warm_up(*(side.port for side in sides.values()))
    turns = [(seconds(_OURS), seconds(_THEIRS)) for _ in range(_ROUNDS)]
    ours, theirs = map(statistics.median, zip(*turns, strict=True))
    what = f"{_AT_ONCE} streams through `{_OURS}`"
    yield Figure(what, ours, peer=f"`{_THEIRS}`", theirs=theirs, at_most=1.1)
