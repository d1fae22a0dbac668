"""What both random operators share: a Hypothesis state machine that turns a seed into moves.

An operator knows only what it has written and asked for, and never looks at the stack. So a seed
gives the same moves wherever a kill lands, and Hypothesis' trivial examples cost no real run.
"""

import collections
import copy
import functools
from dataclasses import dataclass, replace
from typing import Literal
from unittest import mock

import hypothesis
from hypothesis import stateful
from hypothesis import strategies as st
from hypothesis.internal.conjecture.providers import HypothesisProvider

from tests.soak import stack_file
from tests.soak.stack_file import StackFile

_CANDIDATES = 8


@dataclass(frozen=True)
class Move:
    words: str
    file: StackFile | None = None
    command: Literal["up", "park", "resume"] = "up"
    outcome: Literal["works", "fails", "refused", "any"] = "works"
    refusal: str = ""  # what its message must hold
    node: str = ""  # to park, to resume, or whose machine to replace
    gives_up: tuple = ()  # the keys of the nodes whose own disk may go
    moves_endpoint: bool = False
    changes_machines: bool = False
    # These two choose among whatever resources the state then has.
    replace: int | None = None
    target: int | None = None
    kill_at: int = 0  # the number of an event
    lost_reply: int = 0  # the number of a call that changes something
    kind: str = ""  # the rule that made it


def move(times=1, when=lambda self: True):
    """A rule that is made `times` in each round. Left alone, Hypothesis would favour a few."""

    def decorate(method):
        name = method.__name__

        def rule(self, data):
            self.draw = data.draw
            self.made[name] += 1
            method(self)
            self.moves[-1] = replace(self.moves[-1], kind=name.replace("_", " "))
            if not self.is_unfinished and not any(map(self.is_due, self.shares)):
                self.made.clear()

        rule.__name__ = name
        rule = stateful.rule(data=st.data())(rule)
        rule = stateful.precondition(lambda self: self.is_due(name))(rule)
        rule.share = (times, when)
        return rule

    return decorate


def next_name(name):
    """A third rename comes back to the first name."""
    stem, _, ending = name.partition("-")
    return stem + {"": "-b", "b": "-c", "c": ""}[ending]


class Operator(stateful.RuleBasedStateMachine):
    is_unfinished = False  # a round does not end while it is

    def __init__(self, file, games):
        super().__init__()
        self.file, self.moves = copy.deepcopy(file), []
        games.append(self.moves)
        self.made, self.picked = collections.Counter(), collections.Counter()
        self.shares = {n: r.share for n, r in vars(type(self)).items() if hasattr(r, "share")}

    def is_due(self, name):
        times, when = self.shares[name]
        return self.made[name] < times and when(self)

    def pick(self, options):
        """One of those that were picked least."""
        least = min(self.picked[option] for option in options)
        option = self.draw(st.sampled_from([o for o in options if self.picked[o] == least]))
        self.picked[option] += 1
        return option

    def one_of(self, *changes):
        by_name = {change.__name__: change for change in changes}
        return by_name[self.pick(list(by_name))]()

    def any_group(self, groups=None):
        groups = groups or self.file.groups
        return groups[self.draw(st.integers(0, len(groups) - 1))]

    # Changes. Each edits the file, and returns the plain `up` that applies it.

    def change_clients(self):
        is_there = "ci" in self.file.clients
        self.file.clients = ["default"] if is_there else ["default", "ci"]
        return Move(f"{'remove' if is_there else 'add'} a client")

    def change_max_uptime(self):
        group = self.any_group()
        group.max_uptime += 3600
        return Move(f"raise max_uptime of {group.name}")

    def change_model(self):
        group = self.any_group()
        [group.model] = set(stack_file.GOOD_MODELS) - {group.model}
        return Move(f"change the model of {group.name}")

    def rename_work(self):
        group, what = self.any_group(), self.pick(["step", "upload", "engine"])
        setattr(group, what, next_name(getattr(group, what)))
        return Move(f"rename the {what} of {group.name}", moves_endpoint=what == "engine")

    def rename_group(self):
        group = self.any_group()
        group.renamed_from, group.name = group.name, next_name(group.name)
        words = f"rename {group.renamed_from} to {group.name} with renamed_from"
        return Move(words, changes_machines=True)


def moves_of(operator, file, seed, count):
    """The most varied of a few games. Hypothesis' first is the same for every seed."""
    games = []
    settings = hypothesis.settings(
        max_examples=_CANDIDATES,
        stateful_step_count=count,
        phases=[hypothesis.Phase.generate],
        derandomize=False,
        database=None,
        deadline=None,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    seeded = hypothesis.seed(seed)(functools.partial(operator, file, games))
    # It would mix in the numbers in gpunode's source, so that a fix changed a seed's moves.
    with mock.patch.object(HypothesisProvider, "_maybe_draw_constant", lambda *_, **__: None):
        stateful.run_state_machine_as_test(seeded, settings=settings)
    whole = [moves for moves in games[1:] if len(moves) == count]
    return max(whole, key=lambda moves: len({move.words for move in moves}))
