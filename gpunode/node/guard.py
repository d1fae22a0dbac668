"""Keeps strangers from the ports that vLLM and SGLang open between their own processes.

Those listen on all addresses, most at random numbers, and let whoever connects run code. So the
rule goes by the engines' user: what it serves answers only this node and the cluster's others.
"""

from __future__ import annotations

import shutil
from pathlib import Path

from gpunode.node import Json, files, packages, services
from gpunode.node.errors import StepError
from gpunode.node.job import Job, output_of
from gpunode.node.services.systemd import Systemd, quote_path

_NAME = "guard"
_TABLE = "inet gpunode_engines"
_UNIT = f"gpunode-{_NAME}.service"


def _rules_file(job: Job) -> Path:
    return job.layout.root / "guard.nft"


def _rules(uid: int, settings: Json) -> str:
    peers = ", ".join(["127.0.0.1", *settings.get("peers", [])])
    meeting = f"tcp dport {settings['port']} drop" if "port" in settings else ""
    return f"""\
table {_TABLE}
delete table {_TABLE}
table {_TABLE} {{
    chain replies {{
        type filter hook output priority 0
        oifname "lo" accept
        ip daddr {{ {peers} }} accept
        meta skuid {uid} ct direction reply drop
    }}
    chain requests {{
        type filter hook input priority 0
        iifname "lo" accept
        ip saddr {{ {peers} }} accept
        {meeting}
    }}
}}
"""


def _unit(rules: Path) -> str:
    # nftables.service flushes all tables when it starts.
    return f"""\
# Written by gpunode. `pulumi up` undoes changes.
[Unit]
Description=gpunode {_NAME}
After=nftables.service
PartOf=nftables.service
ReloadPropagatedFrom=nftables.service
Before=network.target

[Service]
Type=oneshot
RemainAfterExit=yes
ExecStart=nft -f {quote_path(rules)}
ExecReload=nft -f {quote_path(rules)}
ExecStop=-nft delete table {_TABLE}

[Install]
WantedBy=multi-user.target
"""


def _loaded() -> str:
    status, lines = output_of("nft", "list", "table", *_TABLE.split())
    return "" if status else files.fingerprint(lines)


def check(job: Job) -> list[str]:
    if "guard" not in job.remembered:
        return []
    is_enabled = output_of("systemctl", "is-enabled", _UNIT).status == 0
    is_whole = is_enabled and _rules_file(job).exists() and _loaded() == job.remembered["guard"]
    return [] if is_whole else ["the rules that guard the engines' ports were changed"]


def apply(job: Job) -> None:
    manager, settings = services.manager(job.layout), job.params.get("guard")
    if settings is None:
        if _rules_file(job).exists():
            manager.unregister(job, _NAME)
            _rules_file(job).unlink()
        return
    try:
        if not isinstance(manager, Systemd):
            raise StepError("that takes root and systemd")
        _load(job, manager, settings)
    except StepError as error:
        problem = f"the ports between the engine's processes cannot be guarded: {error}"
        if settings.get("peers"):
            raise StepError(problem, error.log) from None
        if job.layout.kind != "container":  # which publishes none of them
            job.warn(f"{problem}; keep strangers from this host with a firewall")


def _load(job: Job, manager: Systemd, settings: Json) -> None:
    if not shutil.which("nft"):
        packages.install(job, ["nftables"])
    account, rules = job.layout.engine_account(), _rules_file(job)
    assert account
    files.write(rules, _rules(account.pw_uid, settings))
    job.run(["nft", "-f", rules], "nftables refuses the rules")
    files.write(manager.definition(_NAME), _unit(rules))
    job.run(["systemctl", "enable", "-q", "--now", _UNIT], "systemd refused the unit")
    job.memory["guard"] = _loaded()
