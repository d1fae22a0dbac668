"""A misspelt key of a step fails mypy, on the plan's side and on the node's."""

import re
import subprocess
import sys

import pytest

from tests.support.stacks import REPOSITORY

pytestmark = pytest.mark.slow("mypy")

HEADER = """\
from gpunode.common.params.custom import CustomContext, CustomParams, CustomSecrets
from gpunode.node.job.context import Job
from gpunode.node.steps.wireguard import WireGuardJob
from gpunode.plan.steps import kinds
from gpunode.plan.steps.step import StepPlan
step: StepPlan
any_job: Job
vpn: WireGuardJob
own: Job[CustomParams, CustomContext, CustomSecrets]
"""
# Each line has the right text and then a wrong one, between the angle brackets.
LINES = {
    "the plan writes a parameter": 'kinds.WIREGUARD.plan({"<port|prot>": 1})',
    "the plan writes an optional one": 'kinds.CUSTOM.plan({"run": "", "<sudo|sudoo>": True})',
    "the plan gives a value": 'kinds.WIREGUARD.plan({"port": <1|"1">})',
    "the plan writes the context": 'kinds.CUSTOM.plan({}, context={"<upload_from|from>": ""})',
    "the plan writes a secret": 'kinds.CUSTOM.plan({}, secrets={"<env|envs>": {}})',
    "the plan goes round the kind": '<kinds.VOLUME.plan(|StepPlan("v", "volume", >{"device": ""})',
    "a component adds a late input": (
        'kinds.WIREGUARD.edited(step, kinds.WIREGUARD.params_of(step) | {"<mtu|mut>": 1})'
    ),
    "the node reads a parameter": 'vpn.params["<port|prot>"]',
    "the node reads an optional one": 'if own.params.get("<sudo|sudoo>"): pass',
    "the node reads the context": 'own.context.get("<again|agian>")',
    "the node reads a secret": 'vpn.secrets["<private_key|privatekey>"]',
    "the node writes its memory": 'vpn.memory["<file|files>"] = ""',
    "the node goes round the kind": '<vpn|any_job>.params["port"]',
}


@pytest.fixture(scope="module")
def failing(tmp_path_factory):
    """Checks both spellings in one run of mypy. Returns each failing line's file and subject."""
    folder = tmp_path_factory.mktemp("snippets")
    for name, choice in (("right", r"\1"), ("wrong", r"\2")):
        lines = [re.sub(r"<(.*?)\|(.*?)>", choice, line) for line in LINES.values()]
        (folder / f"{name}.py").write_text(HEADER + "\n".join(lines))
    command = [sys.executable, "-m", "mypy", f"--cache-dir={folder / 'cache'}"]
    command += [folder / "right.py", folder / "wrong.py"]
    done = subprocess.run(command, cwd=REPOSITORY, capture_output=True, text=True)
    assert done.returncode == 1 and not done.stderr, done.stdout + done.stderr
    subjects = ["the header"] * HEADER.count("\n") + list(LINES)
    errors = re.findall(r"(right|wrong)\.py:(\d+): error", done.stdout)
    return {(name, subjects[int(number) - 1]) for name, number in errors}


def test_each_wrong_line_fails_and_no_right_one(failing):
    assert failing == {("wrong", subject) for subject in LINES}
