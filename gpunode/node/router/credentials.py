"""Keeps and tries the credentials with which the router starts and parks rented machines.

They have a file of their own, since a parked machine's key cannot be fetched again.
"""

from __future__ import annotations

import json
import os
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple, cast

from gpunode.common import files
from gpunode.common.node_key import RouterKey
from gpunode.common.params.pools import Member
from gpunode.common.params.router import RouterParams
from gpunode.common.params.router_keys import TRIAL, RouterResult, Verdict, rented_members
from gpunode.common.step_errors import StepError
from gpunode.node.layout import Layout
from gpunode.node.router import table
from gpunode.node.router.software import Software

_CHECK_SECONDS, _APPLY_SECONDS = 30, 200  # the second outlasts a cloud's rate limit

Keys = dict[str, RouterKey]  # by a member's first name


class Choice(NamedTuple):
    kept: Keys  # also those that are refused at present, which may pass
    lacking: dict[str, str]  # with the reasons

    @property
    def working(self) -> Keys:
        return {name: key for name, key in self.kept.items() if name not in self.lacking}

    @property
    def result(self) -> RouterResult:
        names = {name: key["name"] for name, key in self.working.items() if key.get("name")}
        return {"keys": names, "lacking": self.lacking} if self.kept or self.lacking else {}


def _path(layout: Layout) -> Path:
    return table.path(layout).with_name("credentials.json")


def _members(params: RouterParams) -> dict[str, Member]:
    return {member["first_name"]: member for member in rented_members(params)}


def _machine(member: Member) -> str:
    return f"{member['machine']['provider']}:{member['machine']['instance']}"


def _stored(layout: Layout, params: RouterParams) -> Keys:
    """Returns those that are for today's machines, and of the scope that is written today."""
    stored, found = cast(Keys, files.read_json(_path(layout))), {}
    for name, member in _members(params).items():
        is_wide = member["machine"]["provider"] in params.get("account_keys", ())
        if (key := stored.get(_machine(member))) and (key["scope"] == "account") == is_wide:
            found[name] = key
    return found


def _trial(
    software: Software, params: RouterParams, keys: Keys, seconds: float
) -> dict[str, Verdict]:
    """Returns a verdict for each credential that does not show its machine."""
    if not keys:
        return {}
    members = _members(params)
    handles = {name: {**members[name]["machine"], "credentials": keys[name]} for name in keys}
    try:
        done = subprocess.run(
            [software.python, "-P", "-m", TRIAL],
            input=json.dumps(handles),
            env={**os.environ, "PYTHONPATH": str(software.archive)},
            capture_output=True,
            text=True,
            timeout=seconds,
        )
    except subprocess.TimeoutExpired:
        return {name: {"is_refused": False, "reason": "its cloud does not answer"} for name in keys}
    if done.returncode:
        raise StepError("the router's cloud clients do not run", done.stderr.splitlines()[-5:])
    return cast("dict[str, Verdict]", json.loads(done.stdout))


def _lacking(params: RouterParams, kept: Keys, verdicts: Mapping[str, Verdict]) -> dict[str, str]:
    absent = {name: "it has got none" for name in _members(params) if name not in kept}
    return absent | {name: v["reason"] for name, v in verdicts.items() if v["is_refused"]}


def choose(layout: Layout, software: Software, params: RouterParams, offered: Keys) -> Choice:
    """Takes an offered credential only if it works. A stored one stays unless it is refused."""
    failed = _trial(software, params, offered, _APPLY_SECONDS)
    new = {name: key for name, key in offered.items() if name not in failed}
    stored = _stored(layout, params)
    old = {name: key for name, key in stored.items() if name not in new}
    lacking = _lacking(params, old | new, _trial(software, params, old, _CHECK_SECONDS))
    lacking |= {name: verdict["reason"] for name, verdict in failed.items()}
    return Choice(old | new, lacking)


def save(layout: Layout, params: RouterParams, keys: Keys) -> None:
    members = _members(params)
    if keys:
        by_machine = {_machine(members[name]): key for name, key in keys.items()}
        files.write(_path(layout), json.dumps(by_machine), 0o600)
    else:
        _path(layout).unlink(missing_ok=True)


def drift(
    layout: Layout, software: Software | None, params: RouterParams, unused: Mapping[str, str]
) -> list[str]:
    """`unused` are those that the table lacks. Without `software`, no cloud is asked."""
    stored, members = _stored(layout, params), _members(params)
    verdicts = _trial(software, params, stored, _CHECK_SECONDS) if software else {}
    return [
        f"the router has no credential that starts {members[name]['node']}: {reason}"
        for name, reason in {**unused, **_lacking(params, stored, verdicts)}.items()
    ]
