"""One seed's run on a pool, with `gpunode router` beside it."""

from tests.soak.dealing import Move
from tests.soak.game import Game
from tests.soak.pool.moves import PoolOperator
from tests.soak.pool.promises import PoolPromises
from tests.soak.pool.scenes import Scenes
from tests.soak.pool.world import PoolWorld


class PoolGame(Game):
    OPERATOR, WORLD, PROMISES = PoolOperator, PoolWorld, PoolPromises

    def _carry_out(self, move, world, promises):
        if isinstance(move, Move):  # the first `up`
            self.scenes = Scenes(world, promises)
            return super()._carry_out(move, world, promises)
        getattr(self.scenes, move.scene)(**move.how)
        promises.check_after_a_scene()
        return "done"
