"""The operator of a pool, who also plays its clients. A move names one of the `Scenes`."""

import copy
from dataclasses import dataclass, field, replace

from hypothesis import strategies as st

from tests.soak.dealing import Move, Operator, move, next_name
from tests.soak.stack_file import TARGET


@dataclass(frozen=True)
class PoolMove:
    words: str
    scene: str
    how: dict = field(default_factory=dict)
    kind: str = ""


class PoolOperator(Operator):
    """Each scene leaves the stack as its file says, so that any move can follow any other."""

    @property
    def pool(self):
        return self.file.groups[0]

    def make(self, words, scene, **how):
        self.moves.append(PoolMove(words, scene, how))

    def either(self, rule, *options):
        """Like `pick`, but each rule has its own count of the options."""
        return self.pick([(rule, option) for option in options])[1]

    def with_file(self, up, **how):
        return replace(up, file=copy.deepcopy(self.file), **how)

    def rename_stack(self):
        self.file.stack = next_name(self.file.stack)
        return Move(f"pulumi stack rename {self.file.stack}")

    # Rules.

    @move()
    def ask_cold(self):
        count = self.either("cold", 1, TARGET)
        self.make(f"ask the parked pool {count} at once", "ask_cold", count=count)

    @move()
    def burst(self):
        count = self.draw(st.integers(20, 50))
        self.make(f"send a burst of {count} to the parked pool", "ask_cold", count=count)

    @move(when=lambda self: self.pool.count > 1)
    def load(self):
        self.make("load both nodes, and fall quiet until they are parked", "rise_and_fall")

    @move(times=2)
    def ask_while_it_parks(self):
        who = self.either("parker", "the router", "its watchdog")
        self.make(
            f"ask while {who} parks a node", "ask_while_it_parks", by_itself=who != "the router"
        )

    @move(times=4)
    def kill_the_router(self):
        steps = ["wakes", "runs", *["drains"] * (self.pool.count > 1), "parks"]
        step, then = self.either("kill", *steps), self.either("then", "leave it dead", "restart it")
        words = f"kill the router while a node {step}, and {then}"
        self.make(words, "kill_the_router", step=step, restarts=then == "restart it")

    @move()
    def second_router(self):
        self.make("ask two routers at once, and then only one", "share_with_a_second_router")

    @move(times=2)
    def add_or_revoke(self):
        up = self.with_file(self.change_clients())
        router = self.either("clients", "with", "without")
        words = f"{up.words} while parked, {router} a router"
        self.make(words, "change_clients", up=up, has_router=router == "with")

    @move(times=2)
    def park_by_hand(self):
        names = [*self.pool.nodes.values()]
        name = self.either("park", "", *names[:1] * (len(names) > 1))
        state = self.either("park while", "running", "parked")
        words = f"{f'gpunode park {name}'.strip()} while {state}, and resume"
        self.make(words, "park_by_hand", name=name, is_running=state == "running")

    @move(times=2, when=lambda self: self.pool.is_rented)
    def take_a_gpu(self):
        count = self.either("taken", *range(1, self.pool.count + 1))
        self.make(f"ask with {count} of {self.pool.count} GPUs taken", "take_gpus", count=count)

    @move(when=lambda self: self.pool.is_rented)
    def lose_a_reply(self):
        self.make("lose the reply to a start", "lose_the_reply_to_a_start")

    @move(times=3)
    def edit(self):
        renames = (self.rename_work, self.rename_group, self.rename_stack)
        up = self.with_file(self.one_of(self.change_model, self.change_max_uptime, *renames))
        state = self.either("edit", "running", "parked")
        self.make(f"{up.words} while {state}", "edit", up=up, is_running=state == "running")

    @move()
    def kill_an_up(self):
        up = self.one_of(self.change_model, self.change_max_uptime, self.rename_work)
        up = self.with_file(up, outcome="any", kill_at=self.draw(st.integers(1, 4)))
        state = self.either("killed up", "running", "parked")
        words = f"{up.words} while {state}, kill at event {up.kill_at}, and up again"
        self.make(words, "kill_an_up", up=up, is_running=state == "running")
