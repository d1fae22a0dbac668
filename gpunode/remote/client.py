"""A typed client of a node, with one method for each call of `gpunode.common.protocol`."""

from collections.abc import Callable, Sequence

from gpunode.common import protocol
from gpunode.common.facts import Facts, Hardware
from gpunode.common.host import LayoutRecord, Owner
from gpunode.common.node_key import Key
from gpunode.common.params.step import StepRequest
from gpunode.common.scaling.pauses import Pause
from gpunode.common.scaling.spending import Interval
from gpunode.remote.session import Session


def gather_facts(session: Session, request: protocol.FactsArgs) -> Facts:
    """Reads all that the preflight needs. It comes first, since a client needs its `layout`."""
    return protocol.FACTS.send(session, request)


def drain(
    session: Session, report: Callable[[str, str], None], only: protocol.OwnedNode | None = None
) -> None:
    """Turns new requests away until the session ends, and waits for the running answers."""
    protocol.DRAIN.send(session, {"only": only}, lambda e: report(e["stream"], e["text"]))


class NodeFiles:
    """A node's end of a file transfer. `gpunode.remote.files.copy.Side` describes the methods."""

    def __init__(self, session: Session) -> None:
        self._session = session

    def describe(self, path: str) -> protocol.Description:
        return protocol.DESCRIBE.send(self._session, {"path": path})

    def is_folder(self, path: str) -> bool:
        return protocol.IS_FOLDER.send(self._session, {"path": path})

    def read_chunk(self, path: str, offset: int) -> str:
        return protocol.READ_CHUNK.send(self._session, {"path": path, "offset": offset})

    def write_chunk(self, path: str, sha256: str, offset: int, data: str) -> None:
        protocol.WRITE_CHUNK.send(
            self._session, {"path": path, "sha256": sha256, "offset": offset, "data": data}
        )

    def commit(self, path: str, sha256: str, mode: int) -> None:
        protocol.COMMIT.send(self._session, {"path": path, "sha256": sha256, "mode": mode})

    def put_files(self, path: str, contents: dict[str, str]) -> None:
        protocol.PUT_FILES.send(self._session, {"path": path, "contents": contents})


class NodeClient:
    """Calls one node on behalf of its owner. `gpunode.remote.pool.client` makes one.

    A call raises `Unreachable` if the connection is lost, and `NodeError` if it fails on the node.
    A client does not connect again; ask the pool for a new one.
    """

    def __init__(self, session: Session, layout: LayoutRecord, owner: Owner) -> None:
        self.session = session
        self.files = NodeFiles(session)
        self._layout = layout
        self._owner = owner

    def hardware(self, where: protocol.WhereToLook) -> Hardware:
        """Reads the host's GPUs, its private network and the size of its models' disk."""
        return protocol.HARDWARE.send(self.session, {"layout": self._layout, **where})

    def sshd_settings(self, users: list[str], ends: list[str]) -> list[protocol.SshdSettings]:
        """Asks sshd what holds for each user, on a connection whose `$SSH_CONNECTION` is `ends`."""
        return protocol.SSHD_SETTINGS.send(self.session, {"users": users, "ends": ends})

    def boot_id(self) -> str:
        return protocol.BOOT_ID.send(self.session, {})

    def reboot(self) -> None:
        """Starts a reboot. The node may go down before it answers."""
        protocol.REBOOT.send(self.session, {})

    def claim(self) -> None:
        """Records on the host that it belongs to the owner."""
        protocol.CLAIM.send(self.session, {"layout": self._layout, "owner": self._owner})

    def release(self) -> list[str]:
        """Removes the node's steps from the host, unless it is another's now. Returns warnings."""
        node, token = self._owner["node"], self._owner["token"]
        return protocol.RELEASE.send(
            self.session, {"layout": self._layout, "node": node, "token": token}
        )

    def is_parked(self) -> bool:
        """Says whether `park` has stopped the host's services."""
        return protocol.IS_PARKED.send(self.session, {"layout": self._layout})

    def phase(self) -> protocol.NodePhase:
        """Says whether the node's services are stopped, or are just coming up after a wake."""
        return protocol.PHASE.send(self.session, {"layout": self._layout})

    def drain(self, report: Callable[[str, str], None]) -> None:
        """Drains the node's engines, unless the host is another's now."""
        node, token = self._owner["node"], self._owner["token"]
        drain(self.session, report, {"layout": self._layout, "node": node, "token": token})

    def park(self) -> None:
        """Stops the host's services, and keeps them from starting at boot."""
        protocol.PARK.send(self.session, {"layout": self._layout, "token": self._owner["token"]})

    def resume(self, planned: list[str]) -> list[StepRequest]:
        """Starts the services again. Returns the steps that are not `planned`, the last first."""
        return protocol.RESUME.send(self.session, {"layout": self._layout, "planned": planned})

    def expect_parking(self) -> None:
        """Tells the watchdog that the cloud will park the node, so its next boot is a resume."""
        protocol.EXPECT_PARKING.send(self.session, {"layout": self._layout})

    def deliver_key(self, key: Key) -> None:
        """Sends the watchdog its code, and the key with which the node can end its billing."""
        token = self._owner["token"]
        protocol.DELIVER_KEY.send(
            self.session, {"layout": self._layout, "token": token, "key": key}
        )

    def set_held(self, is_held: bool) -> None:
        """Leaves or removes the mark by which routers know that `gpunode park` parked the node."""
        token = self._owner["token"]
        protocol.HOLD.send(
            self.session, {"layout": self._layout, "token": token, "is_held": is_held}
        )

    def wake(self) -> None:
        """Undoes a parking and its hold. Unlike `resume`, it leaves no step to be run again."""
        protocol.WAKE.send(self.session, {"layout": self._layout, "token": self._owner["token"]})

    def intervals(self, known: Sequence[Interval] = ()) -> list[Interval]:
        """Gives the node these intervals, and returns them together with its own."""
        token = self._owner["token"]
        return protocol.INTERVALS.send(
            self.session, {"layout": self._layout, "token": token, "intervals": list(known)}
        )

    def pause(self, pauses: list[Pause]) -> None:
        """Sets, renews or lifts pauses of the router that runs on this node."""
        token = self._owner["token"]
        protocol.PAUSE.send(
            self.session, {"layout": self._layout, "token": token, "pauses": pauses}
        )

    def limits(self) -> protocol.LimitsReport:
        return protocol.LIMITS.send(self.session, {"layout": self._layout})

    def check(self, step: StepRequest) -> list[str]:
        """Returns how the node differs from what the step left there."""
        return protocol.CHECK.send(self.session, {"layout": self._layout, "step": step})

    def run(
        self,
        step: StepRequest,
        action: str,
        run_id: str,
        start: int,
        on_event: Callable[[protocol.RunEvent], None],
    ) -> protocol.RunOutcome:
        """Starts or joins a run of the step, and follows it from record number `start` on."""
        request: protocol.RunArgs = {
            "layout": self._layout,
            "owner": self._owner,
            "step": step,
            "action": action,
            "run_id": run_id,
            "start": start,
        }
        return protocol.RUN.send(self.session, request, on_event)

    def step_states(self) -> dict[str, protocol.StepState]:
        """Returns the node's own account of each step that has run on it."""
        return protocol.STEP_STATES.send(self.session, {"layout": self._layout})

    def start_head(self, step: str) -> None:
        """Tells a cluster's head, which is restarting, that all other ranks have started."""
        protocol.START_HEAD.send(self.session, {"layout": self._layout, "name": step})

    def health(self) -> protocol.Health:
        """Returns the engines' versions and restarts, and the free disk and GPU memory."""
        return protocol.HEALTH.send(self.session, {"layout": self._layout})

    def logs(
        self,
        wanted: list[str],
        count: int,
        follow: bool,
        on_event: Callable[[protocol.LogEvent], None],
        positions: dict[str, str] | None = None,
    ) -> None:
        """Passes on the last `count` lines of each log, and then new ones if `follow` is set.

        A log that has a position from an earlier event goes on from there.
        """
        request: protocol.LogsArgs = {
            "layout": self._layout,
            "wanted": wanted,
            "count": count,
            "follow": follow,
            "positions": positions or {},
        }
        protocol.LOGS.send(self.session, request, on_event)
