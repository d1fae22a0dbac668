"""`gpunode resume` on a cluster. Single nodes are resumed in the stories of limits."""

from tests.support import gpus


def test_a_cluster_parks_and_wakes_whole_and_leaves_no_drift(stack, hosts, downloads):
    head, worker = (gpus.configure(hosts.start(), gpus=1) for _ in "ab")
    downloads.add_makers()
    engine = {"model": gpus.add_model(downloads, "test/big")}
    engine["install"] = {"path": "/usr/local/bin/vllm"}
    group = {"machine": hosts.machine(a=head, b=worker), "engines": {"vllm": engine}}
    stack.configure({"big": group | {"cluster": True, "limits": {"idle": "1h"}}}).up()
    assert "a: it is parked" in stack.gpunode("park", "b")
    assert "a: test/big answers" in stack.gpunode("resume", "b")
    assert not stack.preview().changes
