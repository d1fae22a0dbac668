"""A pod's network volume never bills unseen, and is never deleted unasked."""

import pytest

from gpunode import clouds
from gpunode.clouds.errors import CloudError, InvalidRequest
from gpunode.control.audit import Audit
from gpunode.control.machines import Unreported
from tests.support.nodes import Node, new_process

KEPT = {"volume": {"size_gb": 50, "name": "models"}}
PARKED = {"state": "parked"}


class Killed(BaseException):
    pass


def client():
    new_process()
    return clouds.connect("runpod", lambda name: None)


def change(node, group=None, **keys):
    node.rental = Node("runpod", group, **keys).rental
    node.refresh()
    return node.up()


def lasting_disk(node):
    return client().lasting_disk(node.rental, node.state["claim"]["token"])


def without_its_pod(runpod, group=None):
    node = Node("runpod", group).up()
    runpod.remove(runpod.machines()[0])
    [volume] = runpod.volumes.values()
    return node, volume


def mounted(runpod):
    [pod] = runpod.machines()
    return runpod.volumes[pod["mounts"]["network"][0]["volumeId"]]


def killed_before_its_pod(runpod, monkeypatch, group=None):
    def kill(*arguments):
        raise Killed

    node = Node("runpod", group)
    with monkeypatch.context() as patches, pytest.raises(Killed):
        patches.setattr("gpunode.clouds.providers.runpod.api.RunPodApi.create_pod", kill)
        node.up()
    assert len(runpod.volumes) == 1
    return node


def test_a_node_has_a_network_volume_where_there_are_any(runpod):
    node, other = Node("runpod", region="EU-NL-1").up(), Node("runpod", region="US-TX-4").up()
    [volume] = runpod.volumes.values()
    assert [pod["mounts"] for pod in runpod.machines()] == [
        {"network": [{"volumeId": volume["id"], "path": "/workspace"}]},
        {"persistent": {"size": 60, "path": "/workspace"}},
    ]
    assert (volume["size"], volume["type"]) == (60, "STANDARD")
    assert "EU-NL-1" in lasting_disk(node) and lasting_disk(other) is None


def test_the_next_pod_gets_the_nodes_volume_and_waits_for_its_data_center(runpod):
    node, volume = without_its_pod(runpod)
    runpod.sold_out.add("EU-RO-1")
    with pytest.raises(CloudError, match="in stock"):
        change(node)
    with pytest.raises(CloudError, match="is in EU-RO-1; add that region, or write disposable"):
        change(node, region="US-KS-2")
    runpod.sold_out.clear()
    change(node, gpu="L40S", disk_gb=80)
    assert mounted(runpod) is volume and volume["size"] == 80 and len(runpod.volumes) == 1


def test_a_disposable_node_moves_and_loses_its_volume_only_once_that_has_worked(runpod):
    node, volume = without_its_pod(runpod)
    runpod.sold_out.add("EU-RO-1")
    runpod.switch_on("ssh_silent")
    with pytest.raises(CloudError, match="no machine came up"):
        change(node, disposable=True)
    assert list(runpod.volumes.values()) == [volume]
    runpod.switch_off("ssh_silent")
    change(node, disposable=True)
    assert [mounted(runpod)] == list(runpod.volumes.values()) != [volume]


@pytest.mark.parametrize("group", [{}, KEPT])
def test_a_volume_that_a_kill_left_is_seen_and_ties_the_node_nowhere(runpod, monkeypatch, group):
    node = killed_before_its_pod(runpod, monkeypatch, group)
    [disk] = client().disks()
    assert disk.token == node.state["claim"]["token"] and lasting_disk(node) is None
    runpod.sold_out.add("EU-RO-1")
    node.up()
    assert [volume["dataCenter"] for volume in runpod.volumes.values()] == ["US-KS-2"]


def test_destroy_keeps_no_volume_that_never_had_a_pod(runpod, monkeypatch):
    killed_before_its_pod(runpod, monkeypatch, KEPT).destroy()
    assert runpod.leftovers() == []


@pytest.mark.parametrize("delay", [0, 40, 200])
def test_a_lost_reply_leaves_one_volume_however_late_it_is_listed(runpod, clock, delay):
    runpod.listing_delay = delay
    runpod.switch_on("volume_reply_lost", 1)
    node = Node("runpod").up()
    clock.sleep(200)
    change(node)
    assert [mounted(runpod)] == list(runpod.volumes.values())


def test_a_pod_whose_volume_cannot_be_marked_gets_no_data(runpod):
    def refuse_the_rename(request):
        if request.method == "GET" and request.path.startswith("/v2/network-volumes/"):
            first = len(runpod.calls)
            runpod.interruptions = dict.fromkeys(range(first, first + 3), "500 before")
            runpod.after_call = lambda request: None

    runpod.after_call = refuse_the_rename
    with pytest.raises(CloudError, match="HTTP 500 to PATCH"):
        (node := Node("runpod")).up()
    assert runpod.machines() == []
    node.up()
    assert lasting_disk(node) and len(runpod.volumes) == 1


def test_a_list_that_shows_an_old_name_loses_no_data(runpod, monkeypatch):
    node, volume = without_its_pod(runpod)
    stale = {**volume, "name": f"{volume['name']}-new"}
    page = runpod._page
    monkeypatch.setattr(
        runpod, "_page", lambda r, key, rows: page(r, key, rows if key == "pods" else [stale])
    )
    runpod.sold_out.add("EU-RO-1")
    change(node)
    assert volume["id"] in runpod.volumes


@pytest.mark.parametrize("name", ["models", None])
def test_a_written_volume_outlives_the_stack_and_is_adopted(runpod, said, name):
    group = {"volume": {"size_gb": 50, **({"name": name} if name else {})}}
    node = Node("runpod", group, region="US-KS-2").up()
    assert node.machine["device"] == "/workspace" and lasting_disk(node) is None
    node.destroy()
    [volume] = runpod.volumes.values()
    assert any(f"--delete runpod:volume:{volume['id']}" in line for line in said)
    [disk], elsewhere = client().disks(), Node("runpod", group, region="EU-RO-1")
    assert (disk.name, disk.token) == (node.rental.volume.name, "")
    assert client().is_in_reach(disk, node.rental)
    assert not client().is_in_reach(disk, elsewhere.rental)
    with pytest.raises(CloudError, match="is in US-KS-2; add that region"):
        elsewhere.up()
    Node("runpod", group).up()
    assert mounted(runpod) is volume
    with pytest.raises(InvalidRequest, match="is attached to the machine"):
        Node("runpod", group).up()


def test_the_users_own_volume_is_adopted_as_it_is_and_others_are_left_alone(runpod):
    own, other = runpod.add_volume("models", 200, "US-KS-2"), runpod.add_volume("photos")
    node = Node("runpod", KEPT).up()
    assert mounted(runpod) is own and client().disks() == []
    node.destroy()
    assert runpod.leftovers() == ["models", "photos"] and own["size"] == 200
    other["name"] = "models"
    with pytest.raises(InvalidRequest, match="are all called models"):
        Node("runpod", KEPT).up()


def test_the_nodes_own_volume_is_kept_by_writing_its_name(runpod):
    node, volume = without_its_pod(runpod)
    change(node, {"volume": {"size_gb": 60, "name": volume["name"]}}).destroy()
    assert list(runpod.volumes.values()) == [volume]


def test_a_taken_gpu_costs_no_files_on_a_network_volume(runpod, said):
    node = change(Node("runpod").up(), PARKED)
    [first], volume = runpod.machines(), mounted(runpod)
    runpod.take_gpu(first)
    with pytest.raises(CloudError, match="rent another on the same volume with"):
        change(node)
    runpod.sold_out.add("EU-RO-1")
    with pytest.raises(CloudError, match=f"The machine {first['id']} is still there"):
        change(node, if_taken="replace")
    runpod.sold_out.clear()
    assert change(node, if_taken="replace").machine["instance"] != first["id"]
    assert mounted(runpod) is volume and not any("disk is lost" in line for line in said)


def test_a_taken_gpu_costs_the_persistent_disk(runpod, said):
    keys = {"region": "US-TX-4", "if_taken": "replace"}
    node = change(Node("runpod", **keys).up(), PARKED, **keys)
    runpod.take_gpu(runpod.machines()[0])
    change(node, **keys)
    assert len(runpod.machines()) == 1 and any("its own disk is lost" in line for line in said)


def test_cleanup_leaves_the_volume_of_a_pod_that_lives(runpod):
    runpod.switch_on("volume_in_use_is_deleted")
    node = Node("runpod").up()
    client().cleanup(node.rental, node.machine["token"])
    assert len(runpod.volumes) == 1


def test_a_volume_is_not_deleted_from_under_the_users_own_pod(runpod):
    runpod.switch_on("volume_in_use_is_deleted")
    node = Node("runpod").up()
    [pod] = runpod.machines()
    runpod.pods["mine"] = pod | {"id": "mine", "name": "my notebook"}
    with pytest.raises(CloudError, match="is kept, and bills, since the pod mine uses it"):
        node.destroy()
    runpod.remove(runpod.pods["mine"])
    runpod.switch_on("volume_stays_busy", 3)
    node.destroy()
    assert runpod.leftovers() == []


def test_the_audit_prices_a_pod_and_its_volume_once_each(runpod, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    node = Node("runpod").up()
    new_process()
    pod, volume = Audit().run([]).items
    assert volume.status == f"60 GB, on {node.machine['instance']}"
    assert pod.usd_per_hour + volume.usd_per_hour == pytest.approx(node.machine["usd_per_hour"])
    for item in (pod, volume):
        item.delete(Unreported("audit"))
    assert runpod.leftovers() == []
