"""The watchdogs of a cluster tell each other how long they have been idle."""

from gpunode.node.limits.peers import Peers
from tests.support.ports import free_port
from tests.support.stacks import eventually


def test_peers_tell_only_each_other():
    port = free_port()
    places = {"127.0.0.3": ["127.0.0.4"], "127.0.0.4": ["127.0.0.3"], "127.0.0.5": ["127.0.0.3"]}
    head, worker, stranger = (
        Peers({"address": own, "others": others, "port": port}) for own, others in places.items()
    )
    head.used -= 500
    eventually(lambda: 500 <= worker.idle() < 600)
    assert (stranger.idle(), stranger.silent) == (float("inf"), ["127.0.0.3"])
