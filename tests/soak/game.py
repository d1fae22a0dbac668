"""One seed's run: a first `up`, the moves with the checks after each, and `destroy`."""

import collections
import time

from tests.soak.dealing import Move, moves_of
from tests.soak.moves import FleetOperator
from tests.soak.promises import Promises
from tests.soak.stack_file import first_file
from tests.soak.world import World


class Game:
    OPERATOR, WORLD, PROMISES = FleetOperator, World, Promises

    def __init__(self, seed, count):
        self.seed, self._first = seed, first_file(seed)
        self.moves = moves_of(self.OPERATOR, self._first, seed, count)
        self.passed = collections.Counter()  # the moves, by their kind and their ending
        self._lines = []

    def play(self, folder, before_destroy=lambda world, promises: None):
        first = self._first
        fleet = " and ".join(group.provider for group in first.groups)
        with self.WORLD() as world:
            world.set_up(folder, first)
            promises = self.PROMISES(world)
            try:
                self._make(0, Move(f"the first up, on {fleet}", first), world, promises)
                for number, move in enumerate(self.moves, 1):
                    ending = self._make(number, move, world, promises)
                    self.passed[move.kind, ending] += 1
                before_destroy(world, promises)
                self._lines.append("destroy")
                world.printed = ""
                world.printed = world.stack.destroy().text
                promises.check_destroyed(first)
            except Exception as error:
                again = f"scripts/soak {len(self.moves)} {self.seed} repeats these moves:"
                error.add_note("\n".join([world.story(), again, *self._lines]))
                raise

    def _make(self, number, move, world, promises):
        started, world.printed = time.monotonic(), ""
        self._lines.append(f"{number:3}  {move.words}")
        ending = self._carry_out(move, world, promises)
        print(f"seed {self.seed} {self._lines[-1]}, {time.monotonic() - started:.1f} s", flush=True)
        return ending

    def _carry_out(self, move, world, promises):
        result = world.make(move)
        if resource := result.resource:
            self._lines[-1] += f" {resource['kind']} {resource['name']}"
        self._lines[-1] += f": {result.ending}"
        promises.check(move, result)
        return result.ending
