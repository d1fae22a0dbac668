"""OpenStack through the real engine and control plane. Each server is backed by a real host."""

import json
import re

import pytest

from tests.support.machines.openstack import IMAGE, Project
from tests.support.stacks import REPOSITORY, answer, answers_again, eventually

ENGINES = {"ollama": {"model": {"hf": "test/smol"}, "device": "cpu", "context": 512}}
NOTE = {"note": "echo made >>~/note"}


@pytest.fixture
def cloud(openstack):
    return openstack


def group(machine=None, **keys):
    return {"machine": {"provider": "openstack", "flavor": "gpu.1x", **(machine or {})}, **keys}


def node(stack):
    """Without its hostname, which the rig gives anew at each boot."""
    return stack.outputs().nodes["chat-0"].model_copy(update={"hostname": None})


def changed(run):
    return set(run.changes) | set(run.plugin_changes)


def serving(stack, volume_name=None, others=None, **machine):
    machine |= {"spot": True, "zone": "rig-1a", "volume_type": "fast", "usd_per_hour": 1.5}
    volume = {"size_gb": 1, "name": volume_name}
    return stack.configure(
        {"chat": group(machine, volume=volume, engines=ENGINES), **(others or {})}
    )


def answering_node(stack, downloads):
    """Returns the node, once it has answered with the model of the first download."""
    outputs = stack.outputs()
    with stack.tunnel():
        assert "Paris" in answer(outputs.endpoint().url, outputs.api_key(), "smol")
    assert downloads.times_fetched("/cdn/test/smol/smol-Q8_0.gguf") == 1
    return node(stack)


@pytest.mark.soak
def test_a_model_is_downloaded_once_for_all_of_a_nodes_servers(stack, cloud, downloads):
    first = a_spot_server_is_priced_and_rented(stack, cloud, downloads.add_makers())
    a_renamed_stack_changes_nothing_and_shows_no_secret(stack, cloud)
    a_preempted_server_is_resumed(stack, cloud, downloads, first)
    another_flavor_keeps_the_address_and_the_volumes(stack, cloud, downloads, first)
    a_router_on_another_server_is_let_in(stack, cloud)
    the_volume_outlives_a_destroy_and_is_adopted(stack, cloud, downloads)


def a_spot_server_is_priced_and_rented(stack, cloud, downloads):
    assert "chat: $1.50 an hour (up $1.50)" in serving(stack).preview().text
    assert cloud.leftovers() == []
    stack.up()
    first, [server] = answering_node(stack, downloads), cloud.servers()
    assert "preemptible" in server["tags"] and first.machine_id == f"openstack:{server['id']}"
    return first


def a_renamed_stack_changes_nothing_and_shows_no_secret(stack, cloud):
    stack.rename("other", "moved")
    assert changed(stack.up()) == set()
    exported = stack.pulumi("stack", "export") + stack.printed
    for secret in (cloud.password, "PRIVATE KEY", "cloud-config"):
        assert secret not in exported


def a_preempted_server_is_resumed(stack, cloud, downloads, first):
    cloud.preempt()
    assert "it is EXPIRED" in stack.preview().text
    assert "which bills again" in stack.up().text
    assert answering_node(stack, downloads) == first


def another_flavor_keeps_the_address_and_the_volumes(stack, cloud, downloads, first):
    replaced = serving(stack, flavor="gpu.2x").up()
    assert "is lost" not in replaced.text and not replaced.plugin_changes
    second, [server] = answering_node(stack, downloads), cloud.servers()
    assert server["flavor"]["original_name"] == "gpu.2x"
    assert second.address == first.address and second.machine_id != first.machine_id


def a_router_on_another_server_is_let_in(stack, cloud):
    edge = {"edge": group({"flavor": "small"})}
    added = serving(stack, others=edge, flavor="gpu.2x").configure(router="edge").up()
    assert "chat-0/machine" not in added.changes and changed(stack.preview()) == set()
    [rule] = (name for name in added.plugin_changes if "/group-chat/" in name)
    assert "tcp/22 from " in rule and rule.endswith("/32")
    outputs = stack.outputs()
    with stack.running("gpunode", "router"):
        answers_again(outputs.url, outputs.api_key(), "smol")
    removed = serving(stack, flavor="gpu.2x").configure(router=False).up()
    assert removed.plugin_changes[rule] == "delete"


def the_volume_outlives_a_destroy_and_is_adopted(stack, cloud, downloads):
    cloud.preempt()
    assert "(1 GB) is kept, and goes on billing" in stack.destroy().text
    [volume] = cloud.volumes()
    assert cloud.listed_by_the_client() == {"volume": [volume.name]}
    assert volume.volume_type == "fast.rig-1a"
    assert f"adopting {volume.name}" in serving(stack, volume.name).up().text
    answering_node(stack, downloads)


def with_a_volume(stack, machine=None, **volume):
    machine = {"keep_disk": False, "disk_gb": 5, "user": "admin", **(machine or {})}
    keys = {"volume": {"name": "models", **volume}, "models_dir": "/srv/models"}
    return stack.configure({"chat": group(machine, **keys)})


def gigabytes(cloud):
    return round(int(cloud.host.run("df -B1 --output=size /srv/models").split()[1]) / 2**30)


def losses(stack):
    return set(re.findall(r"deletes the volume (\S+), and its data is lost", stack.preview().text))


def test_volumes_grow_and_no_loss_is_unannounced(stack, cloud):
    kept_volumes_are_adopted_and_grown(stack, cloud)
    xfs_grows_on_a_running_server(stack, cloud)
    a_smaller_size_and_a_newer_image_change_nothing(stack, cloud)
    written_defaults_lose_nothing(stack)
    [boot] = [volume for volume in cloud.volumes() if volume.is_bootable]
    each_loss_is_refused_or_announced(stack, boot)
    a_volume_with_a_snapshot_is_kept(stack, cloud, boot)


def kept_volumes_are_adopted_and_grown(stack, cloud):
    with_a_volume(stack, {"keep_disk": True}, size_gb=1).up()
    cloud.host.run("echo data >/srv/models/note; echo system >/root/note")
    stack.destroy()
    assert len(cloud.leftovers()) == 2
    with_a_volume(stack, {"keep_disk": True}, size_gb=2).up()
    assert cloud.host.run("cat /srv/models/note /root/note").split() == ["data", "system"]
    assert gigabytes(cloud) == 2


def xfs_grows_on_a_running_server(stack, cloud):
    """Without CAP_SYS_RESOURCE, ext4 is unmounted to be grown. XFS needs no such thing."""
    cloud.host.install("xfsprogs")
    cloud.host.run("umount /srv/models; mkfs.xfs -qf /dev/disk/by-id/virtio-*")
    [server] = cloud.servers()
    stack.up()
    cloud.host.run("echo data >/srv/models/note")
    with_a_volume(stack, size_gb=3, keep=False).up()
    assert (gigabytes(cloud), cloud.host.run("cat /srv/models/note")) == (3, "data")
    assert [s["id"] for s in cloud.servers()] == [server["id"]]


def a_smaller_size_and_a_newer_image_change_nothing(stack, cloud):
    newer = cloud.admin.image.create_image(
        IMAGE, data=b"newer", disk_format="raw", container_format="bare", allow_duplicates=True
    )
    try:
        cloud.admin.image.update_image(newer, visibility="public")
        shrunk = with_a_volume(stack, size_gb=1, keep=False).preview()
    finally:
        cloud.admin.image.delete_image(newer)
    assert changed(shrunk) == set() and "models keeps its 3 GB; it cannot shrink" in shrunk.text


def written_defaults_lose_nothing(stack):
    same = {"image": IMAGE, "zone": "rig-1a", "region": "rig-1"}
    kept = with_a_volume(stack, same, size_gb=3, keep=False).preview()
    assert set(kept.changes.values()) == {"update"} and not kept.plugin_changes, kept.text
    assert "is lost" not in kept.text


def each_loss_is_refused_or_announced(stack, boot):
    with_a_volume(stack, size_gb=3, name="other")
    assert "another volume would delete the disk of chat-0" in stack.preview(ok=False).text
    with_a_volume(stack, {"disposable": True}, size_gb=3, name="other")
    assert losses(stack) == {boot.name}
    with_a_volume(stack, size_gb=3, keep=False)
    assert "may not be replaced" in stack.up("--replace=**volume:Volume::**", ok=False).text
    assert losses(stack.configure({})) == {boot.name, "models"}


def a_volume_with_a_snapshot_is_kept(stack, cloud, boot):
    cloud.own.block_storage.create_snapshot(volume_id=boot.id, name="baked", force=True)
    assert "is kept, since it has a snapshot" in stack.configure({}).up().text
    assert cloud.leftovers() == [boot.name]


def test_a_new_address_a_full_cloud_and_a_dead_server(stack, cloud, control_plane, tmp_path):
    stack.configure({"chat": group(steps=NOTE)}).up()
    before, volumes = node(stack), [volume.id for volume in cloud.volumes()]
    the_firewall_follows_the_operator(stack, cloud)
    assert node(stack) == before
    a_shelved_server_waits_for_capacity(stack, cloud, control_plane, tmp_path / "other")
    a_stopped_server_is_started(stack, cloud, before)
    a_server_in_error_is_replaced(stack, cloud, before)
    assert [volume.id for volume in cloud.volumes()] == volumes
    a_renamed_group_keeps_its_server(stack)


def the_firewall_follows_the_operator(stack, cloud):
    cloud.operator = "198.51.100.1"
    cloud.follow_now()
    [ours] = (found for found in cloud.own.network.security_groups() if found.name != "default")
    cloud.own.network.create_security_group_rule(
        security_group_id=ours.id, direction="ingress", protocol="udp"
    )
    moved = stack.configure(allow_from=[cloud.operator]).up()
    assert re.findall("someone also opened (.*);", moved.text)[-1] == "udp/1-65535 from 0.0.0.0/0"
    assert "someone also opened tcp" not in moved.text
    rules = {name.rpartition(" ")[2]: how for name, how in moved.plugin_changes.items()}
    assert rules == {"198.51.100.1/32": "create", "203.0.113.7/32": "delete"}
    assert moved.changes == {"chat-0": "update"}  # it logs in, since the refresh could not


def a_shelved_server_waits_for_capacity(stack, cloud, control_plane, folder):
    cloud.act("shelve", "SHELVED_OFFLOADED")
    folder.mkdir()
    with Project(control_plane, folder) as other:
        compute = other.own.compute
        for _ in range(2):
            wish = {"flavor_id": compute.find_flavor("gpu.2x").id, "networks": "none"}
            image = other.own.image.find_image(IMAGE).id
            disk = {"uuid": image, "source_type": "image", "destination_type": "volume"}
            wish["block_device_mapping"] = [disk | {"boot_index": 0, "volume_size": 5}]
            compute.wait_for_server(compute.create_server(name="filler", **wish), interval=1)
        assert "no capacity to resume it, so it stays SHELVED_OFFLOADED" in stack.up(ok=False).text
        assert [server["status"] for server in cloud.servers()] == ["SHELVED_OFFLOADED"]
    eventually(lambda: not other.servers())
    stack.up()


def a_stopped_server_is_started(stack, cloud, before):
    cloud.act("os-stop", "SHUTOFF")
    stack.up()
    assert node(stack) == before


def a_server_in_error_is_replaced(stack, cloud, before):
    cloud.act("os-resetState", "ERROR", {"state": "error"})
    assert re.search(r"replacing \S+ on the same volumes: ERROR \(", stack.up().text)
    after = node(stack)
    assert after.address == before.address and after.machine_id != before.machine_id


def a_renamed_group_keeps_its_server(stack):
    before = node(stack)
    stack.configure({"talk": group(steps=NOTE, renamed_from="chat")}).up()
    assert stack.outputs().nodes["talk-0"].machine_id == before.machine_id
    assert stack.gpunode("ssh", "talk-0", "cat ~/note").split() == ["made"]


@pytest.mark.soak
def test_a_server_that_refuses_our_key_is_replaced_once(stack, cloud):
    stack.environment["GPUNODE_TIME_SCALE"] = "0.05"
    stack.configure({"chat": group(timeouts={"boot": "10h", "ssh": "1h"})})
    cloud.refusals = 3
    failed = stack.up(ok=False).text
    assert "refuses our key" in failed and "No machine is left" in failed
    assert (len(cloud.seen), cloud.servers()) == (2, [])
    stack.up()
    assert (len(cloud.seen), len(cloud.servers()), len(cloud.volumes())) == (4, 1, 1)


def killed_up(stack, cloud):
    """Returns the servers that it has left."""
    cloud.is_booting = False
    with stack.running("pulumi", "up", "--yes", "--skip-preview") as (process, log):
        eventually(lambda: cloud.servers() or process.poll() is not None)
        assert process.poll() is None, log.read_text()
        process.kill()
    eventually(lambda: not any("pulumi.dynamic" in c for c in stack.processes().values()))
    stack.cancel()
    assert "chat-0/machine" not in stack.resources()
    cloud.is_booting = True
    return cloud.servers()


def forget_all_of_the_plugins(stack):
    """As if each of its resources had been made just before a kill."""
    state = json.loads(stack.pulumi("stack", "export"))
    resources = state["deployment"]["resources"]
    lost = {r["urn"] for r in resources if r["type"].startswith("openstack:")}
    resources[:] = [r for r in resources if r["urn"] not in lost]
    for resource in resources:
        resource["dependencies"] = [u for u in resource.get("dependencies", []) if u not in lost]
        resource.pop("propertyDependencies", None)
    (stack.folder / "state.json").write_text(json.dumps(state))
    stack.pulumi("stack", "import", "--file", "state.json")


def test_a_killed_up_is_adopted_or_swept(stack, cloud):
    stack.configure({"chat": group(volume={"size_gb": 1, "keep": False})})
    destroy_sweeps_what_a_killed_up_left(stack, cloud)
    up_adopts_what_a_killed_up_left(stack, cloud)
    audit_deletes_what_a_removed_stack_left(stack, cloud)


def destroy_sweeps_what_a_killed_up_left(stack, cloud):
    killed_up(stack, cloud)
    audit = json.loads(stack.gpunode("audit", "--json"))
    assert [item["stack"] for item in audit] == ["test"] * 4
    assert "floating IPs: 1, routers: 1" in [item["status"] for item in audit]
    forget_all_of_the_plugins(stack)
    stack.destroy()
    assert cloud.leftovers() == []


def up_adopts_what_a_killed_up_left(stack, cloud):
    [server], made = killed_up(stack, cloud), cloud.leftovers()
    forget_all_of_the_plugins(stack)
    assert "adopting the machine" in stack.up().text
    assert [s["id"] for s in cloud.servers()] == [server["id"]] and cloud.leftovers() == made
    assert changed(stack.preview()) == set()


def audit_deletes_what_a_removed_stack_left(stack, cloud):
    stack.pulumi("stack", "rm", "--force", "--yes", "--preserve-config")
    audit = json.loads(stack.gpunode("audit", "--json"))
    assert [item["stack"] for item in audit] == [None] * 4
    stack.gpunode("audit", "--yes", *(f"--delete={item['id']}" for item in audit))
    assert cloud.leftovers() == []


def test_each_refusal_is_plain_and_leaks_nothing(stack, cloud):
    def refused(machine=None, **keys):
        text = stack.configure({"chat": group(machine, **keys)}).up(ok=False).text
        assert cloud.servers() == []
        return text

    cloud.write_clouds(rig=cloud.entry | {"auth": cloud.entry["auth"] | {"password": "wrong"}})
    assert "OpenStack refuses the credentials" in refused()
    cloud.write_clouds(rig=cloud.entry)
    assert "no flavor gpu.1; did you mean gpu.1x" in refused({"flavor": "gpu.1"})
    cloud.admin.set_compute_quotas(cloud.id, cores=3)
    assert "quota is spent (cores: 4 more needed, 3 free)" in refused()
    cloud.admin.set_compute_quotas(cloud.id, cores=64)
    assert cloud.leftovers() == []

    twins = [cloud.own.block_storage.create_volume(name="twin", size=1) for _ in range(2)]
    said = refused(volume={"size_gb": 1, "name": "twin"})
    assert all(volume.id in said for volume in twins) and cloud.leftovers() == ["twin", "twin"]

    # No limit tells of this quota, so it is the plugin that meets it.
    path = f"/os-quota-sets/{cloud.id}"
    assert cloud.admin.block_storage.put(path, json={"quota_set": {"volumes_fast.rig-1a": 0}}).ok
    assert "the OpenStack project's quota is spent (VolumeLimitExceeded" in refused()

    said = refused({"flavor": "gpu.soldout", "volume_type": "universal.rig-1a"})
    assert "no capacity for gpu.soldout" in said and "No valid host" in said
    assert "No machine is left" in said
    stack.destroy()
    assert cloud.leftovers() == ["twin", "twin"]


def test_what_exists_is_used_and_left_and_groups_may_be_in_two_clouds(
    stack, cloud, hosts, control_plane, tmp_path
):
    for words in (
        "network create --disable-port-security own",
        "subnet create --network own --subnet-range 10.9.0.0/24 own",
    ):
        cloud.client(*words.split())
    network = cloud.own.network
    outside = network.find_network("external-network").id
    router = network.create_router(name="own", external_gateway_info={"network_id": outside})
    network.add_interface_to_router(router, network.find_subnet("own").id)
    address = network.create_ip(floating_network_id=outside).floating_ip_address
    storage = cloud.own.block_storage
    base = storage.create_volume(name="base", size=5, image_id=cloud.own.image.find_image(IMAGE).id)
    storage.wait_for_status(base, interval=1)
    snapshot = storage.wait_for_status(
        storage.create_snapshot(volume_id=base.id, name="baked"), interval=1
    )
    before = cloud.leftovers()

    (tmp_path / "second").mkdir()
    with Project(control_plane, tmp_path / "second", hosts) as second:
        cloud.write_clouds(rig=cloud.entry, second=second.entry)
        own = {"network": "own", "public_ip": address, "snapshot": "baked", "flavor": "small"}
        other = {"cloud": "second", "region": "rig-1", "snapshot": "baked", "flavor": "small"}
        text = stack.configure({"a": group(own), "b": group(other, count=2)}).up().text
        assert "b-0/boot: there is no snapshot baked" in text and "filters nothing" not in text
        assert "not counted, since no price is known: a-0, b-0, b-1" in text
        assert stack.outputs().nodes["a-0"].address == address
        assert snapshot.id in [volume.snapshot_id for volume in cloud.volumes()]
        [port] = network.ports(device_id=cloud.servers()[0]["id"])
        assert port.is_port_security_enabled
        assert len(second.servers()) == 2 and len(list(second.own.network.routers())) == 1

        stack.configure({"a": group(own | {"cloud": "rig"}), "b": group(other)})
        assert "a-0/boot" not in " ".join(stack.up().plugin_changes)
        assert (len(second.servers()), len(second.volumes())) == (1, 1)
        assert len(list(second.own.network.ips())) == 1
        stack.destroy()
        assert (cloud.leftovers(), second.leftovers()) == (before, [])


def test_credentials_in_the_stack_are_encrypted_and_can_change(
    stack, cloud, control_plane, tmp_path
):
    def use(credential):
        stack.pulumi("config", "set", "openstack:applicationCredentialId", credential.id)
        key = "openstack:applicationCredentialSecret"
        stack.pulumi("config", "set", "--secret", key, "--", credential.secret)

    del stack.environment["OS_CLOUD"]
    stack.configure({"chat": group()})
    assert "OpenStack needs credentials" in stack.preview(ok=False).text
    identity = cloud.own.identity
    first, second = (identity.create_application_credential(cloud.user, name) for name in "ab")
    stack.pulumi("config", "set", "openstack:authUrl", cloud.entry["auth"]["auth_url"])
    use(first)
    stack.up()
    assert first.secret not in stack.pulumi("stack", "export") + stack.printed

    identity.delete_application_credential(cloud.user, first)
    use(second)
    assert changed(stack.up("--run-program")) == set()

    for key in ("authUrl", "applicationCredentialId", "applicationCredentialSecret"):
        stack.pulumi("config", "rm", f"openstack:{key}")
    (tmp_path / "other").mkdir()
    with Project(control_plane, tmp_path / "other") as other:
        stack.environment |= {f"OS_{k.upper()}": v for k, v in other.entry["auth"].items()}
        assert f"and the node is in {cloud.id}" in stack.preview("--run-program", ok=False).text
    stack.environment |= {f"OS_{k.upper()}": v for k, v in cloud.entry["auth"].items()}
    assert changed(stack.up("--run-program")) == set()
    assert cloud.password not in stack.pulumi("stack", "export")
    stack.destroy()
    assert cloud.leftovers() == []


def test_the_components_serve_a_program_of_its_own(stack, cloud):
    example = REPOSITORY / "examples" / "openstack-components" / "__main__.py"
    (stack.folder / "__main__.py").write_text(example.read_text())
    key = cloud.hosts.key_file.read_text()
    stack.pulumi("config", "set", "--secret", "example:private_key", "--", key)
    for name, value in {"flavor": "small", "allow_from": cloud.operator}.items():
        stack.pulumi("config", "set", f"example:{name}", value)
    stack.up()
    [address] = cloud.own.network.ips()
    assert stack.raw_outputs()["address"] == address.floating_ip_address
    assert cloud.host.run("cat /etc/motd") == "Made by Pulumi"
    assert "Made by Pulumi" not in stack.pulumi("stack", "export")
    [group] = (found for found in cloud.own.network.security_groups() if found.name != "default")
    assert group.id in [rule["remote_group_id"] for rule in group.security_group_rules]
    assert changed(stack.preview()) == set()
    stack.destroy()
    assert cloud.leftovers() == [
        volume.name for volume in cloud.volumes() if not volume.is_bootable
    ]
    assert len(cloud.volumes()) == 1
