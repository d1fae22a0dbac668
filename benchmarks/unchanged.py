"""25 hosts that serve a model and need no change, checked by gpunode, pyinfra and Ansible."""

import json
import os
import re
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks import floor
from benchmarks.figures import Figure
from benchmarks.lab import PARALLEL, Lab, expect, up
from benchmarks.meter import measure, medians
from gpunode.common import Json
from tests.support import assets
from tests.support.machines.hosts import Host

_HOSTS = 25
_ROUNDS = 3
_PYINFRA, _ANSIBLE = "pyinfra==3.10.0", "ansible-core==2.19.15"
_SCRIPTS = Path(__file__).parent / "peers"
_LARGE_FILES = (
    "opt/gpunode/engines/*/*/bin/ollama",
    "opt/gpunode/tools/*/caddy",
    "var/lib/gpunode/models/*/*/blobs/*",
)


def _compiled(requirement: str) -> Path:
    """Returns a peer's environment with its modules compiled, as pip would leave it."""
    folder: Path = assets.makers_client(requirement)
    # Some packages carry files that do not compile, so the status says nothing.
    subprocess.run([folder / "bin/python", "-m", "compileall", "-qq", folder / "lib"], check=False)
    return folder


def _wanted(host: Host) -> Json:
    """What a refresh looks at on this host, for the peers to look at too."""
    root = host.root
    record = json.loads((root / "opt/gpunode/state/steps/serve.ollama/record.json").read_text())
    paths, params = record["memory"]["files"], record["params"]
    urls = f"127.0.0.1:{params['port']}/", f"127.0.0.1:{params['engine_port']}/api/version"
    return {
        "home": "/opt/gpunode/home",
        "present": [f"/{p.relative_to(root)}" for name in _LARGE_FILES for p in root.glob(name)],
        "files": {path: f"{root}{path}" for path in paths},
        "units": [Path(path).name for path in paths if path.endswith(".service")],
        "probe": f"curl -s -w '%{{http_code}}' -o /dev/null {urls[0]} -o /dev/null {urls[1]}",
    }


class _Peers:
    def __init__(self, lab: Lab, hosts: Sequence[Host]) -> None:
        self._lab, self._addresses = lab, [host.ip for host in hosts]
        self._pyinfra = _compiled(_PYINFRA) / "bin/pyinfra"
        self._ansible = _compiled(_ANSIBLE) / "bin/ansible-playbook"
        (lab.folder / "wanted.json").write_text(json.dumps({h.ip: _wanted(h) for h in hosts}))
        (lab.folder / "inventory.py").write_text(f"hosts = {self._addresses}\n")
        (lab.folder / "inventory.ini").write_text("\n".join(self._addresses))

    def _run(self, *command: object, **environment: str) -> str:
        folder = self._lab.folder
        environment |= {"HOME": str(folder), "WANTED": str(folder / "wanted.json")}
        options = {"cwd": folder, "env": os.environ | environment, "stdin": subprocess.DEVNULL}
        return str(assets.run(*map(str, command), **options))

    def pyinfra(self) -> None:
        # --yes skips its pass that only detects changes, and --no-wait lets each host run ahead.
        printed = self._run(
            *(self._pyinfra, "--yes", "--no-wait", "--json", "--parallel", _HOSTS, "--sudo"),
            *("--user", "admin", "--key", self._lab.hosts.key_file),
            *("--data", "ssh_strict_host_key_checking=off"),
            *("--data", "ssh_known_hosts_file=/dev/null"),
            *("inventory.py", _SCRIPTS / "pyinfra_checks.py"),
        )
        operations = json.loads(printed)["results"]["operations"]
        unchanged = {len(operation["no_change"]) for operation in operations}
        expect(unchanged == {_HOSTS}, f"pyinfra left {unchanged} hosts unchanged")

    def ansible(self) -> None:
        shared = "-o ControlMaster=auto -o ControlPersist=5s"
        printed = self._run(
            *(self._ansible, "--forks", _HOSTS, "--user", "admin", "--inventory", "inventory.ini"),
            _SCRIPTS / "ansible_checks.yaml",
            ANSIBLE_PIPELINING="1",
            ANSIBLE_PYTHON_INTERPRETER="/usr/bin/python3",
            ANSIBLE_HOST_KEY_CHECKING="0",
            ANSIBLE_SSH_ARGS=f"-F {self._lab.hosts.ssh_config} {shared}",
            LC_ALL="C.UTF-8",
        )
        whole = re.findall(r"ok=6 +changed=0 +unreachable=0 +failed=0", printed)
        expect(len(whole) == _HOSTS, f"Ansible left {len(whole)} hosts unchanged")


def run(lab: Lab) -> Iterator[Figure]:
    hosts, downloads = lab.start(_HOSTS), lab.downloads.add_makers()
    engine = {
        **downloads.add_file("ollama.tgz", assets.ollama_gzip_release()),
        "model": downloads.add_file("minilm.gguf", assets.embedding_model()),
        "device": "cpu",
        "context": 512,
    }
    stack = lab.stack(hosts, {"engines": {"ollama": engine}})
    measure("installing", lambda: up(stack, *PARALLEL))
    idle, peers = floor.copy_of(lab, stack), _Peers(lab, hosts)
    up(idle, *PARALLEL)
    floor.expect_same_size(idle, stack)

    def check(*options: str) -> None:
        printed = up(stack, *PARALLEL, "--expect-no-changes", *options)
        expect("warning" not in printed, f"a host was not checked:\n{printed}")

    times = medians(
        _ROUNDS,
        {
            "gpunode": check,
            "pyinfra": peers.pyinfra,
            "gpunode, no refresh": lambda: check("--refresh=false"),
            "floor": lambda: up(idle, *PARALLEL, "--expect-no-changes"),
        },
    )
    ansible = measure("Ansible", peers.ansible).seconds
    hosts[-1].run("systemctl disable -q gpunode-engine.ollama")
    expect("is not enabled" in up(stack, *PARALLEL), "the refresh that was timed finds no drift")

    what, ours, pyinfra = f"{_HOSTS} hosts, nothing to change", times["gpunode"], times["pyinfra"]
    yield Figure(what, ours, peer="pyinfra", theirs=pyinfra, at_most=0.5)
    yield Figure(what, ours, peer="Ansible", theirs=ansible)
    yield Figure(what, ours, peer=floor.FLOOR, theirs=times["floor"])
    what, ours = "The same with `--refresh=false`", times["gpunode, no refresh"]
    yield Figure(what, ours, peer="pyinfra", theirs=pyinfra)
