"""Carries out the moves on a pool. Each scene first brings about the state that it starts from."""

import contextlib
import signal
import time

from tests.simulators.server import Dropped
from tests.soak.dealing import Move
from tests.soak.pool import clients
from tests.soak.stack_file import DOWN_AFTER, TARGET
from tests.support.stacks import eventually


class Scenes:
    def __init__(self, world, promises):
        self._world, self._promises, self._router = world, promises, None

    # What the scenes are made of.

    def _expect_a_router(self):
        self._router = self._router or self._world.start_router()
        assert self._router.is_alive, "the router has ended by itself"

    @property
    def url(self):
        self._expect_a_router()
        return self._router.url

    @property
    def _key(self):
        return self._promises.keys["default"]

    def _end_router(self, by):
        if self._router:
            self._router.end(by)
        self._router = None

    def send(self, count=1, is_held=False):
        return clients.send(self.url, self._key, count, is_held)

    def _ask(self, count=1):
        self._promises.check_answers(self.send(count))

    def _hold(self, count=1):
        return [request.begun() for request in self.send(count, is_held=True)]

    def _finish(self, held):
        self._promises.check_answers([request.release(self._world.hosts()) for request in held])

    def _be_parked(self):
        self._expect_a_router()
        self._promises.check_parks()

    def _be_running(self):
        with self._promises.starting(0, 1):
            self._ask()

    def _be(self, is_running):
        return self._be_running() if is_running else self._be_parked()

    @contextlib.contextmanager
    def _kept_running(self):
        self._be_running()
        models = self._promises.models
        with clients.trickle(self.url, self._key) as requests:
            yield
        self._promises.check_answers(requests, models | self._promises.models)

    def _up(self, move):
        self._promises.check(move, self._world.make(move))

    def _load_both_nodes(self):
        """Leaves one running answer on each node, which is a load for only one."""
        first, more = self._hold(), self._hold(TARGET)
        eventually(lambda: self._router.ready_replicas(self._key) == 2)
        second = self._hold()  # it goes to the node with the least load
        self._finish(more)
        return first + second

    # The scenes.

    def ask_cold(self, count):
        """A burst may wake a second node, since it waits for longer than `up_after`."""
        self._be_parked()
        with self._promises.starting(1, 1 if count <= TARGET else 2):
            self._ask(count)

    def rise_and_fall(self):
        self._be_parked()
        with self._promises.starting(2):
            held = self._load_both_nodes()
            eventually(self._world.is_draining)
            self._ask()
            self._finish(held)
            self._promises.check_parks()

    def ask_while_it_parks(self, by_itself):
        self._be_parked()
        self._be_running()
        is_parking = self._world.watch_for_parking()
        if by_itself:
            self._end_router(signal.SIGKILL)
        eventually(is_parking)
        with self._promises.starting(1):
            self._ask()

    def kill_the_router(self, step, restarts):
        """The requests that it has at that moment may fail."""
        self._be_parked()
        held, starts = [], self._world.starts()
        with self._promises.starting(2 if step == "drains" else 1):
            if step == "wakes":
                self.send()
                eventually(lambda: self._world.starts() - starts)
            elif step == "runs":
                held = self._hold()
            elif step == "drains":
                held = self._load_both_nodes()
                eventually(self._world.is_draining)
            else:
                self._ask()
                eventually(self._world.watch_for_parking())
            self._end_router(signal.SIGKILL)
            if restarts and step == "wakes":  # the new router must see that start through
                self._ask()
        if restarts:
            self._be_running()
        else:
            with self._promises.starting(0):
                self._promises.check_parks()
        for request in held:
            request.release(self._world.hosts()).ended()

    def share_with_a_second_router(self):
        self._be_parked()
        second = self._world.start_router(is_second=True)
        with self._promises.starting(1):
            self._promises.check_answers(self.send() + clients.send(second.url, self._key))
            with self._kept_running():
                time.sleep(2.5 * DOWN_AFTER)  # the second has no use for the node any more
        second.end()

    def change_clients(self, up, has_router):
        self._be_parked()
        if not has_router:
            self._end_router(signal.SIGKILL)
        with self._promises.starting(0):
            result = self._world.make(up)
            self._promises.take_keys()
            self._promises.check_revoked_keys(self.url)  # at once, before the slow checks
            self._promises.check(up, result)
        with self._promises.starting(1):
            newest = self._promises.keys[up.file.clients[-1]]
            self._promises.check_answers(clients.send(self.url, newest))

    def park_by_hand(self, name, is_running):
        self._be(is_running)
        by_node = self._world.machines_by_node()
        machines = {by_node[name]} if name else {*by_node.values()}
        others = {*by_node.values()} - machines
        self._world.gpunode("park", "--yes", *filter(None, [name]))
        self._promises.check_parks(machines, seconds=0)
        with self._promises.starting(0, but=others):
            if others:
                self._ask()
            else:
                self._promises.check_refusal(*self.send(), 503, "gpunode resume")
        with self._promises.starting(len(machines), but=others):
            self._world.gpunode("resume", *filter(None, [name]))
        self._be_running()

    def take_gpus(self, count):
        self._be_parked()
        cloud, rented = self._world.cloud, self._world.rented()
        taken = {name: rented[name] for name in [*self._world.machines_by_node().values()][:count]}
        for machine in taken.values():
            cloud.take_gpu(machine)
        has_another = count < len(rented)
        with self._promises.starting(int(has_another), but=taken):
            [request] = self.send()
            if has_another:
                self._promises.check_answers([request])
            else:
                self._promises.check_refusal(request, 503, "GPU is taken")
        self._promises.check_parks(taken, seconds=0)  # a queued start would bill later
        for machine in taken.values():
            cloud.free_gpu(machine)
        if not has_another:
            time.sleep(float(request.error.response.headers["Retry-After"]))
            self._be_running()
        self._end_router(signal.SIGINT)  # the next scene's nodes must not be backed off from

    def lose_the_reply_to_a_start(self):
        self._be_parked()
        cloud, starts, lost = self._world.cloud, self._world.starts(), []

        def lose(request):
            if self._world.starts() - starts and not lost:
                lost.append(request)
                raise Dropped

        cloud.after_call = lose
        # Vast.ai's call only names the wanted state, so its client may repeat that.
        with self._promises.starting(1, calls=2 if cloud is self._world.vast else 1):
            self._ask()
        assert lost, "no reply was lost"

    def edit(self, up, is_running):
        """On an owned host only engines are counted, and an edit may restart those."""
        if not is_running:
            self._be_parked()
        with (
            self._kept_running() if is_running else contextlib.nullcontext(),
            self._promises.starting(0, 1, 2, but=[f"ssh:{name}" for name in self._world.owned]),
        ):
            self._up(up)
        self._be_running()

    def kill_an_up(self, up, is_running):
        self._be(is_running)
        self._up(up)
        self._promises.check_parks()  # also those that the `up` has woken
        self._up(Move("up again", up.file))
        self._be_running()
