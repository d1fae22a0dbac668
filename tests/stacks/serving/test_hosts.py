"""Serving from owned hosts of each kind: systemd with sudo, root in a container, a plain user."""

import shutil

import pytest

from tests.support import assets
from tests.support.stacks import AWKWARD, ONE_THREAD, answer, answers_again, eventually

ENGINES = ["ollama", "llamacpp"]
MODEL = {"hf": "test/smol", "name": "smol"}


def engines(**common):
    common = {"model": MODEL, "device": "cpu", "context": 512, **common}
    return {"ollama": common, "llamacpp": {**common, "args": ONE_THREAD}}


def pid_of(host, program):
    return host.run(f"pgrep -of '/{program}'")


def traces(host):
    """All that an installation can add, but for the models."""
    return host.run(
        "getent passwd; getent group;"
        "{ cat /root/onstart.sh; ls /var/spool/cron/crontabs; crontab -lu admin; } 2>&1 | cat -v;"
        "find /opt /etc/systemd/system /root /tmp /home -name .gpunode -prune -o -print"
        " | grep -v -e systemd-private -e sudo_as_admin | sort"
    )


def the_kills_are_counted_and_logged_until_a_restart(stack):
    def restarts():
        engines = stack.status()["gpu"]["engines"]
        assert all(engine["version"] for engine in engines.values())
        return {name: engine["restarts"] for name, engine in engines.items()}

    assert restarts() == {"llamacpp": 1, "ollama": 1}
    stack.gpunode("restart", "gpu", "llamacpp")
    assert restarts() == {"llamacpp": 0, "ollama": 1}
    lines = stack.gpunode("logs", "gpu", "llamacpp", "-n", "1000").splitlines()
    [begun] = [n for n, line in enumerate(lines) if line.endswith("| restarting engine.llamacpp")]
    for part in (lines[:begun], lines[begun:]):
        assert any(line[19:].startswith("  gpu service.engine.llamacpp | ") for line in part)


@pytest.mark.parametrize("kind", ["systemd", "container", "user"])
def test_a_hosts_life(stack, hosts, downloads, kind):
    host = hosts.start(kind)
    if kind == "user":
        host.install("cron")
        host.run(r"systemctl start cron; printf '# caf\351\r\n\n@yearly :\n' | crontab -u admin -")
    if kind == "container":  # and the oldest Python
        shutil.copytree(assets.conda("python"), host.root / "usr/local/python", symlinks=True)
        host.run("ln -sf /usr/local/python/bin/python3.9 /usr/bin/python3")
    before, listening = traces(host), host.listeners()
    downloads.add_makers()
    group = {"machine": hosts.machine(gpu=host), "engines": engines(env={"VALUE": AWKWARD})}
    if kind == "systemd":
        group["models_dir"] = f"/srv/{AWKWARD}"
    stack.configure({"chat": group}).up()
    outputs = stack.outputs()
    clients = [(outputs.endpoint("chat", e).url, outputs.api_key(), "smol") for e in ENGINES]

    added = host.listeners() - listening
    assert len(added) >= 4 and all(address.startswith("127.0.0.1:") for address in added), added
    owners = host.run("ps -o user= -C ollama,llama-server,caddy").split()
    assert set(owners) == {"admin" if kind == "user" else "gpunode"}
    assert f"VALUE={AWKWARD}" in host.run(f"cat /proc/{pid_of(host, 'llama-server')}/environ")
    if kind != "user":
        assert {"video", "render"} <= set(host.run("id -nG gpunode").split())

    with stack.tunnel():
        for client in clients:
            assert "Paris" in answer(*client)
        host.run("pkill -9 -x 'ollama|llama-server|caddy'")
        for client in clients:
            answers_again(*client)
        the_kills_are_counted_and_logged_until_a_restart(stack)
        host.reboot()
        for client in clients:
            answers_again(*client)
    assert stack.up().changes == {}

    destroyed = stack.destroy()
    assert traces(host) == before
    assert not host.succeeds("pgrep -f '[g]punode|[s]upervisor'")
    assert "the models are kept in" in destroyed.text
    assert host.run("find /srv /var/lib /home -name '*.gguf'")


def test_drift_under_systemd_is_named_and_alone_repaired(stack, hosts, downloads):
    host = hosts.start()
    downloads.add_makers()
    stack.configure({"chat": {"machine": hosts.machine(gpu=host), "engines": engines()}}).up()
    unit, bystander = "gpunode-engine.ollama.service", pid_of(host, "llama-server")
    faults = {
        f"systemctl stop {unit}": f"{unit} is not running",
        f"systemctl disable {unit}": f"{unit} is not enabled",
        f"echo Nice=1 >>/etc/systemd/system/{unit}": f"{unit} is missing or was changed",
    }
    for fault, named in faults.items():
        host.run(fault)
        preview = stack.preview()
        assert named in preview.text
        assert stack.up().changes == preview.changes == {"gpu/serve.ollama": "update"}
    host.run("echo AllowTcpForwarding no >/etc/ssh/sshd_config.d/a.conf; systemctl restart ssh")
    preview, fix = stack.preview(), "write AllowTcpForwarding local"
    assert preview.changes == {} and fix in preview.text
    assert fix in stack.gpunode("status", ok=False)
    host.run("rm /etc/ssh/sshd_config.d/a.conf; systemctl restart ssh")
    assert pid_of(host, "llama-server") == bystander
    assert "gpu service.engine.ollama | " in stack.gpunode("logs", "gpu", "ollama")

    failed = stack.configure({"chat": {"machine": hosts.machine(gpu=host), "engines": engines(
        env={"LLAMA_ARG_BATCH": "many"}
    )}}).up(ok=False)  # fmt: skip
    assert "the engine ended while starting" in failed.text
    assert "The previous settings are serving again" in failed.text
    assert "Paris" in stack.gpunode("chat", "-e", "llamacpp", "--temperature=0", "--max-tokens=10",
        "What is the capital of France?")  # fmt: skip


def test_one_dead_host_of_three_spoils_nothing_else(stack, hosts, downloads):
    a, b = hosts.start(), hosts.start("container")
    downloads.add_makers()
    group = {
        "machine": hosts.machine(a=a, b=b, c=hosts.dead_address()),
        "engines": {"ollama": engines()["ollama"]},
        "timeouts": {"ssh": "2s"},
    }
    failed = stack.configure({"chat": group}).up("--continue-on-error", ok=False)
    assert f"c: host: {hosts.dead_address()}:22 does not answer" in failed.text
    outputs = stack.outputs()
    assert {name: node.status for name, node in outputs.nodes.items()} == {
        "a": "ready",
        "b": "ready",
        "c": "failed",
    }
    assert [outputs.nodes[name].hostname for name in "ab"] == [a.name, b.name]
    urls = outputs.endpoint().urls
    assert list(urls) == ["a", "b"]
    with stack.tunnel():
        for url in urls.values():
            assert "Paris" in answer(url, outputs.api_key(), "smol")
    assert stack.status()["c"]["status"] == "unreachable"

    del group["machine"]["hosts"]["c"]
    stack.configure({"chat": group}).up()
    known = stack.resources()
    a.stop()
    assert "a: host: " in stack.up().text
    assert stack.resources() == known and "a/serve.ollama" in known
    assert list(stack.outputs().endpoint().urls) == ["b"]

    assert "add --yes" in stack.gpunode("forget", "a", ok=False)
    stack.gpunode("forget", "a", "--yes")
    assert stack.resources() == {name for name in known if name.split("/")[0] != "a"}
    stack.destroy()
    assert not b.succeeds("id gpunode")


def test_a_bad_change_stops_at_the_first_node_of_a_group(stack, hosts, downloads):
    both = {"a": hosts.start(), "b": hosts.start()}
    downloads.add_makers()
    engine = engines()["llamacpp"]
    groups = {"chat": {"machine": hosts.machine(**both), "engines": {"llamacpp": engine}}}
    stack.configure(groups).up()
    before = {name: pid_of(host, "llama-server") for name, host in both.items()}
    engine["args"] = ["--no-such-flag"]
    assert (
        "left as it is, since" in stack.configure(groups).up("--continue-on-error", ok=False).text
    )
    assert sum(pid_of(host, "llama-server") == before[name] for name, host in both.items()) == 1


def test_conda_forge_serves_a_host_that_has_no_python_and_no_github(stack, hosts, downloads):
    host = hosts.start()
    host.run("apt-get -qq purge python3-minimal python3.11-minimal")
    model = {**downloads.add_file("smol.gguf", assets.chat_model())}
    group = {"machine": hosts.machine(gpu=host), "engines": engines(model=model, install="conda")}
    stack.configure({"chat": group})
    assert "pulumi up installs it" in stack.gpunode("doctor")
    assert not host.succeeds("command -v python3")
    assert stack.up().text.count("gpu: smol answers") >= 2
    eventually(lambda: stack.status()["gpu"]["status"] == "ready")
