"""Several simulated clouds as one market, in which each can be made to fail a node."""

from tests.support.nodes import MACHINES

# The fault by which a cloud shows stock and refuses the create call, and that of a failed boot.
REFUSES = {
    "hyperstack": "stock_shown_but_refused",
    "lambda": "stock_shown_but_refused",
    "runpod": "no_stock",
    "vast": "offer_gone",
}
FAILS_TO_BOOT = {
    "hyperstack": "build_error",
    "lambda": "key_refused",
    "runpod": "key_refused",
    "vast": "key_refused",
}
_STOCK = {"hyperstack": "n3-L40x1", "lambda": "gpu_1x_a10", "runpod": "NVIDIA GeForce RTX 4090"}


def entries(*names, **keys):
    return [MACHINES[name] | keys for name in names]


class Market(dict):
    """The simulators by provider. `most` is how many machines there have been at once."""

    def __init__(self, clouds):
        super().__init__(clouds)
        self.reset(clouds=False)

    def reset(self, clouds=True):
        self.most, self._hidden = 0, {}
        for cloud in self.values():
            if clouds:
                cloud.reset()
            cloud.after_call = self.count

    def count(self, request=None):
        self.most = max(self.most, len(self.machines()))

    def machines(self):
        """Names the provider of each machine."""
        return [name for name, cloud in self.items() for _ in cloud.machines()]

    def leftovers(self):
        return {name: left for name, cloud in self.items() if (left := cloud.leftovers())}

    def sell_out(self, *names):
        for name in names:
            if name == "vast":
                self._hidden, self[name].offers = self[name].offers, {}
            else:
                self[name].sold_out.add(_STOCK[name])

    def restock(self, name):
        if name == "vast":
            self[name].offers = self._hidden
        else:
            self[name].sold_out.clear()

    def refuse(self, *names):
        for name in names:
            self[name].switch_on(REFUSES[name])

    def fail_to_boot(self, name):
        self[name].switch_on(FAILS_TO_BOOT[name])
