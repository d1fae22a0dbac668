"""Logging in to a host, the preflight, and whose host it is."""

import json

from tests.support.machines.hosts import BRIDGE
from tests.support.stacks import AWKWARD, PROJECT, Stack, eventually

NOTE = {"note": {"run": "echo made >~/note", "check": "test -f ~/note", "remove": "rm ~/note"}}


def changed_files(host):
    upper = host.root.parent / "upper"
    found = (path.relative_to(upper) for path in upper.rglob("*"))
    return {path for path in found if path.parts[0] != "var" and "systemd-private" not in str(path)}


def test_a_failed_preflight_names_each_fix_and_changes_nothing(stack, hosts):
    host = hosts.start("user")
    host.run("systemd-run python3 -m http.server -b 127.0.0.1 8000")
    eventually(lambda: "127.0.0.1:8000" in host.listeners())
    group = {
        "machine": {**hosts.machine(gpu=host), "sudo": True},
        "engines": {"ollama": {"model": {"url": f"http://{BRIDGE}:1/a.gguf", "sha256": "0" * 64}}},
        "access": {"port": 8000},
    }
    before = changed_files(host)
    findings = json.loads(stack.configure({"chat": group}).gpunode("doctor", "--json", ok=False))
    failures = [finding for finding in findings["gpu"] if finding["level"] == "fail"]
    assert [finding["check"] for finding in failures] == ["sudo", "gpu", "ports", "sources"]
    text = stack.up(ok=False).text
    for finding in failures:
        assert f"{finding['text']}; {finding['fix']}" in text
    assert changed_files(host) == before
    assert "8000 in use" in stack.status()["gpu"]["failure"]

    group["preflight"] = {"ignore": ["sudo", "gpu", "ports", "sources"]}
    assert "ignored: 8000 in use" in stack.configure({"chat": group}).gpunode("doctor")


def test_doctor_checks_a_local_node_before_it_exists(stack, downloads):
    downloads.add_repository("a/b", {"b.gguf": b""})
    stack.configure({"dev": {"machine": "local", "engines": {"ollama": {"model": {"hf": "a/b"}}}}})
    assert f"ok    sources: models from {downloads.url}" in stack.gpunode("doctor")
    assert not (stack.folder / ".gpunode").exists()


def test_a_bad_stack_file_gets_all_its_errors_at_once(stack):
    group = {"machine": "local", "timeouts": {"step": 5}, "engnies": {}}
    stack.configure({"dev": group}, clients=["a b"])
    for text in (stack.up(ok=False).text, stack.gpunode("doctor", ok=False)):
        assert "3 problems" in text
        assert "gpunode:groups.dev.engnies: unknown key; did you mean engines?" in text
    assert stack.resources() == set()


def test_sudo_with_a_password_and_requiretty_behind_a_jump_host(stack, hosts):
    jump, host = hosts.start("container"), hosts.start()
    host.run("printf 'Defaults requiretty\\nadmin ALL=(ALL) ALL\\n' >/etc/sudoers.d/admin")
    (host.root / "root/password").write_text(f"admin:{AWKWARD}\n")
    host.run("chpasswd </root/password")
    overrides = {"address": f"admin@{host.inner_ip}", "jump": jump.address, "sudo_password": "sudo"}
    steps = {"root": {"run": "id -un >/who", "sudo": True}, "user": "id -un >~/who"}
    stack.configure({"lab": {"machine": hosts.machine(gpu=overrides), "steps": steps}})

    stack.set_secret("secrets.sudo", "not the password")
    assert "sudo: sudo fails" in stack.up(ok=False).text
    stack.set_secret("secrets.sudo", AWKWARD)
    stack.up()
    assert host.run("cat /who /home/admin/who").split() == ["root", "admin"]
    assert stack.gpunode("ssh", "gpu", "hostname").strip() == host.name
    assert "Permission denied" in stack.gpunode("cp", "gpu:/etc/shadow", "copy", ok=False)
    stack.gpunode("cp", "--sudo", "gpu:/etc/shadow", "copy")
    assert (stack.folder / "copy").read_text() == (host.root / "etc/shadow").read_text()
    stack.destroy()
    assert AWKWARD not in stack.printed


def test_a_changed_host_key_is_refused_and_loses_nothing(stack, hosts):
    host = hosts.start()
    groups = {"lab": {"machine": hosts.machine(gpu=host), "steps": dict(NOTE)}}
    stack.configure(groups).up()
    known = stack.resources()
    host.run("rm /etc/ssh/ssh_host_*; ssh-keygen -A; systemctl restart ssh")
    assert "is not the pinned one" in stack.preview().text
    groups["lab"]["steps"]["more"] = "touch ~/more"
    assert "is not the pinned one" in stack.configure(groups).up(ok=False).text
    assert "Host key verification failed" in stack.gpunode("ssh", "gpu", "true", ok=False)
    assert stack.resources() == known and not host.succeeds("test -e /home/admin/more")

    stack.gpunode("forget", "gpu", "--yes")
    stack.up()
    assert host.succeeds("test -e /home/admin/more")


def test_a_host_belongs_to_one_stack(stack, hosts, tmp_path):
    host = hosts.start()
    groups = {"lab": {"machine": hosts.machine(gpu=host), "steps": NOTE}}
    stack.configure(groups).up()
    with Stack(tmp_path / "other", name="other") as other:
        failed = other.configure(groups).up(ok=False)
        assert f"the host is the node gpu of the stack {PROJECT}/test" in failed.text
        other.destroy()
    assert stack.preview().changes == {}


def test_moving_or_renaming_a_node_runs_nothing_again(stack, hosts):
    host, steps = hosts.start(), {"count": {"run": "echo >>~/runs", "remove": "rm ~/runs"}}
    stack.configure({"one": {"machine": hosts.machine(gpu=host), "steps": steps}}).up()
    moved = stack.configure({"two": {"machine": hosts.machine(gpu=host), "steps": steps}}).up()
    assert moved.changes == {}
    stack.configure({"two": {"machine": hosts.machine(renamed=host), "steps": steps}}).up()
    assert host.run("wc -l </home/admin/runs; id -un gpunode").split() == ["1", "gpunode"]
    stack.destroy()
    assert not host.succeeds("test -e /home/admin/runs || id gpunode")


def test_a_new_address_moves_the_node_and_frees_the_old_host(stack, hosts):
    old, new = hosts.start(), hosts.start("container")
    stack.configure({"lab": {"machine": hosts.machine(gpu=old), "steps": NOTE}}).up()
    stack.configure({"lab": {"machine": hosts.machine(gpu=new), "steps": NOTE}}).up()
    assert new.run("cat /root/note") == "made"
    assert not old.succeeds("test -e /home/admin/note || test -e /opt/gpunode || id gpunode")


def test_the_base_step_waits_for_apt(stack, hosts):
    host = hosts.start()
    lock = "open('/var/lib/dpkg/lock-frontend', 'w')"
    hold = f"import fcntl, time; fcntl.lockf(file := {lock}, fcntl.LOCK_EX); time.sleep(600)"
    host.run(f'systemd-run --unit upgrades python3 -c "{hold}"')
    stack.configure({"lab": {"machine": hosts.machine(gpu=host)}})
    with stack.running("pulumi", "up", "--yes", "--skip-preview") as (process, log):
        eventually(lambda: "waiting for apt to release" in log.read_text())
        told = {
            "stage": "base",
            "status": "working",
            "failure": None,
            "limits": {},
            "warning": None,
        }
        assert stack.status()["gpu"].items() >= told.items()
        host.run("systemctl stop upgrades")
        assert process.wait() == 0, log.read_text()
