"""Users' text stays text on its way to a program. The real program is the judge."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpunode.node.job.context import Job
from gpunode.node.layout import Layout
from gpunode.node.services import Service
from gpunode.node.services.base import launch_script
from gpunode.node.steps import custom
from gpunode.state import properties
from tests.support.plans import node, params

TRICKY = ["'", '"', "$(exit 1)", "`exit 1`", "$HOME", "%", "%h", "{}", "{env.HOME}", "\n", "\\"]
PIECES = st.sampled_from([*TRICKY, " ", "#", ";", "-", "*", "\r", "\u2019"])
CHARACTERS = st.characters(codec="utf-8", exclude_characters="\0")
TEXT = st.lists(PIECES | CHARACTERS, max_size=8).map("".join)
FOLDER = TEXT.map(lambda text: "x" + text.replace("/", ""))
REPORT = "import json, os, sys; print(json.dumps([os.environ['V'], os.getcwd(), *sys.argv[1:]]))"


def sh(script):
    return subprocess.run(["sh", "-c", script], capture_output=True, check=True).stdout


@pytest.mark.slow("supervisord")
@given(TEXT, st.lists(TEXT, max_size=3), FOLDER)
def test_a_services_variables_arguments_and_folder(value, arguments, name):
    with tempfile.TemporaryDirectory() as temporary:
        (folder := Path(temporary, name).resolve()).mkdir()
        service = Service("s", [sys.executable, "-c", REPORT, *arguments], {"V": value}, folder)
        script = launch_script(Layout("user", folder, folder), service)
        assert json.loads(sh(script)) == [value, str(folder), *arguments]


@given(TEXT, TEXT)
def test_a_steps_variables_and_secrets_from_the_stack_file_to_the_script(value, secret):
    with tempfile.TemporaryDirectory() as temporary:
        out = Path(temporary, "out")
        step = {"run": 'printf "%s\\0%s" "$V" "$S" >"$OUT"', "env": {"V": value, "OUT": str(out)}}
        planned = properties.unpack(properties.pack(params(node(steps={"s": step}), "step.s")))
        layout = Layout("user", out.parent, out.parent)
        custom.apply(Job(layout, "step.s", planned, {"env": {"S": secret}}, {}, {}))
        assert os.fsdecode(out.read_bytes()) == f"{value}\0{secret}"
