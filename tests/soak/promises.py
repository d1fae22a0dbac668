"""What must hold after each move: no unasked loss, no unseen bill, limits, and the endpoint."""

import http.client
import io
import json
from dataclasses import dataclass, field

import paramiko
import tenacity

from gpunode.common import files
from gpunode.keys import derived_keys
from gpunode.node.system import locks
from tests.soak import stack_file
from tests.soak.world import UPLOAD_TEXT

_MARKER = "marker"
_ON_THE_VOLUME = f"/var/lib/gpunode/models/{_MARKER}"
_SECONDS_TO_COME_UP = 60


@dataclass
class Known:
    """A machine as the last good `up` left it."""

    machine: str
    ports: set = field(default_factory=set)  # one of these proxies must answer
    keys: dict = field(default_factory=dict)  # by client
    models: set = field(default_factory=set)  # those that were written since, too
    may_move: bool = False  # to another port, since its engine was renamed


class Promises:
    def __init__(self, world):
        self._world, self._stack_key = world, ""
        self._known = {}  # by the node's key, for as long as nobody asks for the disk's loss
        self._volume_of, self._marked_volumes = {}, set()
        self._limits = {}  # by provider: all that were written since the last good `up`
        self._may_be_parked = set()  # nodes' keys
        self._was_cut_short = False

    def check(self, move, result):
        _check_outcome(move, result)
        is_whole = move.command == "up" or (move.command, move.outcome) == ("resume", "works")
        is_good = result.status == 0 and is_whole and move.target is None
        given_up = self._allow_what_was_asked(move, result)
        if is_good:
            self._was_cut_short = False
            self._limits = {group.provider: [group.limits] for group in move.file.groups}
        self._check_soon(is_good)
        machines = self._world.machines()
        if move.command == "park":
            [key] = [key for key, (name, _) in move.file.nodes.items() if name == move.node]
            assert machines[self._known[key].machine].is_parked, f"{move.node} is not parked"
        if is_good:
            assert not given_up & machines.keys(), f"{given_up} was to be replaced, and is not"
            self._remember(machines, self._world.stack.checkpoint(), move)
            self._check_endpoints(machines)

    def _may_lag(self, is_good):
        """A killed `up` leaves steps running, and a resumed machine takes a moment to boot."""
        return not is_good and (self._was_cut_short or self._may_be_parked)

    def _check_soon(self, is_good):
        for attempt in tenacity.Retrying(
            stop=tenacity.stop_after_delay(_SECONDS_TO_COME_UP if self._may_lag(is_good) else 0),
            wait=tenacity.wait_fixed(0.5),
            reraise=True,
        ):
            with attempt:
                self.check_now(with_endpoints=not is_good)

    def check_now(self, with_endpoints=True):
        machines, state = self._world.machines(), self._world.stack.checkpoint()
        self._check_data(machines)
        self._check_bills(machines, state)
        self._check_limits(machines, state)
        if with_endpoints:
            self._check_endpoints(machines)

    def _allow_what_was_asked(self, move, result):
        """Returns the machines that this move is to delete."""
        if move.outcome == "refused":
            return set()
        nodes = move.file.nodes
        self._was_cut_short |= result.was_killed or result.lost_a_reply
        leaving = [key for key in self._known if key in move.gives_up or key not in nodes]
        given_up = {self._known.pop(key).machine for key in leaving}
        for group in move.file.groups:
            self._limits.setdefault(group.provider, []).append(group.limits)
            if group.provider == "hyperstack":
                for key in self._volume_of.keys() - nodes.keys():
                    volume = self._volume_of.pop(key)
                    self._marked_volumes -= set() if group.keeps_volume else {volume}
        for key, (name, group) in nodes.items():
            if group.may_be_parked or (move.command == "park" and name == move.node):
                self._may_be_parked.add(key)
        rotated = move.replace is not None and result.resource.get("outputs", {}).get("client")
        for key, known in self._known.items():
            known.models.add(nodes[key][1].model)
            known.keys = {c: k for c, k in known.keys.items() if c in move.file.clients}
            known.keys.pop(rotated, None)
            known.may_move |= move.moves_endpoint
        return given_up

    def _check_data(self, machines):
        for key, known in self._known.items():
            assert known.machine in machines, f"{known.machine} of {key} was deleted unasked"
            machine = machines[known.machine]
            assert key in self._may_be_parked or not machine.is_parked, f"{key} was parked unasked"
            for path in (_MARKER, f"{stack_file.DATA}/{_MARKER}", stack_file.UPLOADED):
                assert (machine.home / path).exists(), f"{key} has lost ~/{path}"
            if key in self._volume_of:
                self._check_volume(key, machine)
        lost = self._marked_volumes - self._world.hyperstack.volumes.keys()
        assert not lost, f"the volumes {lost} were deleted unasked"

    def _check_volume(self, key, machine):
        if not machine.is_parked:
            assert machine.host, f"{key} does not run"
            assert machine.host.succeeds(f"test -e {_ON_THE_VOLUME}"), f"{key} lost its volume"

    def _check_bills(self, machines, state):
        rented = {name: machine for name, machine in machines.items() if machine.provider != "ssh"}
        tokens = [claim["token"] for claim in state.of_kind("Claim")]
        for name, machine in rented.items():
            assert any(token in machine.label for token in tokens), f"no Claim covers {name}"
        if not self._was_cut_short:
            recorded = _recorded(state)
            assert rented.keys() == recorded, f"the cloud has {[*rented]}, the state {recorded}"

    def _check_limits(self, machines, state):
        """A machine that is not in the state yet has only its Claim."""
        for name, machine in machines.items():
            if machine.is_parked or not (machine.provider == "ssh" or name in _recorded(state)):
                continue
            assert machine.host, f"{name} does not run"
            folder = machine.host.root / "opt/gpunode/limits"
            assert locks.is_held(folder / "lock"), f"no watchdog runs on {name}"
            settings = files.read_json(folder / "settings.json")
            limits = {key: settings[key] for key in ("max_uptime", "idle") if key in settings}
            assert limits in self._limits[machine.provider], f"{name} has the limits {limits}"
            clock = files.read_json(folder / "clock.json")
            counts = clock.get("left", {}).keys() == limits.keys() and not clock["failure"]
            assert counts and clock["enforced_by"] == "node", f"the watchdog of {name}: {clock}"

    def _check_endpoints(self, machines):
        for key, known in self._known.items():
            machine = machines[known.machine]
            if machine.is_parked:
                continue
            ports = known.ports | (_ports_served_by(machine.host) if known.may_move else set())
            for client, api_key in known.keys.items():
                said = [_model_at(machine.host, port, self._stack_key, api_key) for port in ports]
                assert known.models & {*said}, f"the endpoint of {key} gives {client}: {said}"

    def _remember(self, machines, state, move):
        """Checks that the stack is as the file says, and marks what must be kept from now on."""
        outputs, file = state.outputs(), move.file
        self._stack_key = outputs.ssh_private_key.get_secret_value()
        self._may_be_parked = {key for key, (_, group) in file.nodes.items() if group.may_be_parked}
        assert outputs.nodes.keys() == {name for name, _ in file.nodes.values()}, outputs.nodes
        used = set()
        for key, (name, group) in file.nodes.items():
            node = outputs.nodes[name]
            if move.command == "up":  # `gpunode resume` does not write the state
                assert node.status == ("parked" if group.is_parked else "ready"), (name, node)
            if not (machine_id := node.machine_id if group.is_rented else f"ssh:{name}"):
                continue  # nothing is rented for a parked node
            used.add(machine_id)
            machine = machines[machine_id]
            is_right = group.is_pool or machine.is_parked == group.is_parked
            assert is_right, f"{name} is not as its state says"
            before = self._known.get(key, Known(machine_id)).machine
            assert before == machine_id, f"{name} has left {before} behind"
            if not group.is_parked:
                self._mark(key, machine)
                keys = {client: outputs.api_key(client) for client in file.clients}
                self._known[key] = Known(machine_id, state.proxy_ports(name), keys, {group.model})
        assert used == machines.keys(), f"no node has {machines.keys() - used}"
        for group in file.groups:
            if group.provider == "hyperstack" and not group.keeps_volume:
                assert len(self._world.hyperstack.volumes) <= group.count, "a volume is left over"

    def _mark(self, key, machine):
        assert (machine.home / stack_file.UPLOADED).read_text() == UPLOAD_TEXT
        (machine.home / _MARKER).touch()
        (machine.home / stack_file.DATA / _MARKER).touch()
        if machine.provider == "hyperstack":
            self._mark_volume(key, machine)

    def _mark_volume(self, key, machine):
        volume = self._volume_of.setdefault(key, machine.volume)
        assert volume and volume == machine.volume, f"{key} has another volume than {volume}"
        verb = "test -e" if volume in self._marked_volumes else "touch"
        script = f"mountpoint $(dirname {_ON_THE_VOLUME}); {verb} {_ON_THE_VOLUME}"
        assert machine.host.succeeds(script), f"the volume of {key} is not mounted, or lost data"
        self._marked_volumes.add(volume)

    def check_destroyed(self, file):
        hyperstack, left = self._world.hyperstack, []
        if any(group.keeps_volume for group in file.groups):
            assert self._marked_volumes <= hyperstack.volumes.keys(), "a kept volume was deleted"
            for volume in hyperstack.volumes.values():
                left += [volume["name"], volume["environment"]["name"]]
        found = {name for cloud in self._world.clouds for name in cloud.leftovers()}
        assert found == set(left), f"destroy left {found - set(left)}"
        assert not self._world.stack.checkpoint().resources, "destroy left resources in the state"
        for machine in self._world.machines().values():  # only owned hosts are left
            assert (machine.home / _MARKER).exists(), "destroy deleted a file of the user's"
            made = [machine.home / stack_file.DATA, machine.home / stack_file.UPLOADED]
            for path in (machine.host.root / "opt/gpunode", *made):
                assert not path.exists(), f"destroy left {path}"
            assert not machine.host.succeeds("pgrep -f '[g]punode|[v]llm'"), (
                "destroy left a process"
            )


def _check_outcome(move, result):
    assert "Traceback" not in result.text and "a fault in gpunode" not in result.text, "it crashed"
    if result.outcome != "any":
        assert (result.status == 0) == (result.outcome == "works"), f"exit status {result.status}"
    if result.outcome == "refused":
        assert move.refusal in result.text, f"the refusal does not offer {move.refusal}"
        assert not result.touched, f"the refusal came after {result.touched}"


def _recorded(state):
    """A failure elsewhere can end an `up` between a replacement's delete and its create."""
    machines = (one for one in state.resources if one["kind"] == "Machine")
    ids = (one["outputs"]["machine_id"] for one in machines if not one.get("pendingReplacement"))
    return set(filter(None, ids))


def _ports_served_by(host):
    """After a kill the node knows of a renamed engine that the state does not."""
    records = host.root.glob("opt/gpunode/state/steps/serve.*/record.json")
    return {int(files.read_json(path)["params"]["port"]) for path in records}


def _model_at(host, port, stack_key, api_key):
    """The model that answers a client through its own tunnel key, or else what went wrong."""
    private = io.StringIO(derived_keys.tunnel(stack_key, api_key).private)
    question = {"model": stack_file.SERVED, "messages": [], "stream": True}
    try:
        with paramiko.Transport((host.ip, 22)) as ssh:
            ssh.connect(username="gpunode-tunnel", pkey=paramiko.Ed25519Key(file_obj=private))
            proxy = http.client.HTTPConnection("127.0.0.1", port)
            proxy.sock = ssh.open_channel("direct-tcpip", ("127.0.0.1", port), ("127.0.0.1", 0))
            proxy.sock.settimeout(30)
            headers = {"Authorization": f"Bearer {api_key}", "Content-Type": "application/json"}
            proxy.request("POST", "/v1/chat/completions", json.dumps(question), headers)
            reply = proxy.getresponse()
            text = reply.read().decode()
    except (OSError, EOFError, paramiko.SSHException, http.client.HTTPException) as error:
        return repr(error)
    if reply.status != 200:
        return f"HTTP {reply.status}"
    chunks = [json.loads(line[6:]) for line in text.splitlines() if line.startswith("data: {")]
    report = json.loads("".join(chunk["choices"][0]["delta"]["content"] for chunk in chunks))
    return report["config"]["repository"]
