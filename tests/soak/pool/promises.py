"""What must hold of a pool, beside the promises on data, bills and limits that any stack keeps."""

import contextlib
import time

from tests.soak.pool import clients
from tests.soak.promises import Promises
from tests.support.stacks import eventually

_SECONDS_TO_PARK = 120  # a lease, `idle` and a killed `up`'s pause, with room for a busy machine
_SECONDS_TO_WAKE = 1.5  # by then a router has begun a start that it should not make


class PoolPromises(Promises):
    def __init__(self, world):
        super().__init__(world)
        self.keys, self.revoked = {}, set()

    def check(self, move, result):
        super().check(move, result)
        if result.status == 0:
            self.take_keys()
            self.check_preview()

    def take_keys(self):
        """Reads the keys that the last `up` has left. All others are revoked."""
        outputs, before = self._world.stack.outputs(), {*self.keys.values()}
        self.keys = {client: outputs.api_key(client) for client in outputs.api_keys}
        self.revoked |= before - {*self.keys.values()}

    def check_after_a_scene(self):
        for router in self._world.routers:
            assert "Traceback" not in router.log.read_text(), "a router has printed a traceback"
        self._check_soon(is_good=False)

    def _may_lag(self, is_good):
        """A node may be waking or parking at any moment."""
        return True

    def _check_endpoints(self, machines):
        """Only the router gets into a pool's nodes, so the scenes ask that."""

    def _mark_volume(self, key, machine):
        """The node may be parked, so only the cloud is asked."""
        volume = self._volume_of.setdefault(key, machine.volume)
        assert volume and volume == machine.volume, f"{key} has another volume than {volume}"
        self._marked_volumes.add(volume)

    def _check_volume(self, key, machine):
        assert machine.volume == self._volume_of[key], f"{key} lost its volume"

    def check_preview(self):
        preview = self._world.stack.preview()
        assert not preview.changes, f"the preview shows changes:\n{preview.text}"

    @contextlib.contextmanager
    def starting(self, *nodes, but=(), calls=1):
        """Meanwhile no node is started twice, and the number started is one of `nodes`."""
        before = self._world.starts()
        yield
        time.sleep(_SECONDS_TO_WAKE)
        starts = {k: count for k, count in (self._world.starts() - before).items() if k not in but}
        assert max(starts.values(), default=0) <= calls, f"a node was started twice: {starts}"
        wanted = " or ".join(map(str, nodes))
        assert len(starts) in nodes, f"{wanted} nodes were to start, not these: {starts}"

    def check_answers(self, requests, models=None):
        """By default they must come from the model of the last good `up`, or a later one."""
        assert requests, "nothing was asked"
        models = models or self.models
        failed = [one.error or one.model for one in requests if one.ended().model not in models]
        assert not failed, f"{len(failed)} of {len(requests)} requests failed: {failed[:3]}"

    @property
    def models(self):
        return {model for known in self._known.values() for model in known.models}

    def check_refusal(self, request, status, words=""):
        said = request.ended().error or request.model
        assert request.status == status, f"a request was to get {status}, and got: {said}"
        assert words in str(said), f"the refusal does not say {words!r}: {said}"

    def check_revoked_keys(self, url):
        for key in self.revoked:
            self.check_refusal(*clients.send(url, key), 401)

    def check_parks(self, machines=None, seconds=_SECONDS_TO_PARK):
        """With no request, all nodes park, whether or not a router runs."""

        def awake():
            return {name for name in self._world.awake() if not machines or name in machines}

        with contextlib.suppress(AssertionError):
            eventually(lambda: not awake(), seconds)
        assert not (left := awake()), f"these are not parked: {left}"
