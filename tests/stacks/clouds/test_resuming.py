"""`gpunode resume` on a cluster. Single nodes are resumed in the stories of limits."""

from tests.support import gpus


def test_a_cluster_parks_and_wakes_whole_and_leaves_no_drift(stack, hosts, downloads):
    *_, group = gpus.cluster(hosts, downloads)
    stack.configure({"big": group | {"limits": {"idle": "1h"}}}).up()
    assert "a: it is parked" in stack.gpunode("park", "b")
    assert "a: test/big answers" in stack.gpunode("resume", "b")
    assert not stack.preview().changes
