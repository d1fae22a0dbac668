"""Gives every command line of the tests to the pinned engine's own parser. See scripts/parsers."""

import json
import os
import shutil
import ssl
import sys
from pathlib import Path

import pytest

from gpunode.plan.engines import RULES
from tests.support import assets
from tests.support.command_lines import all_command_lines
from tests.support.gpus import COMMAND_LINES


@assets.cached("real-{}")
def environment(requirement, path):
    uv = shutil.which("uv")
    env = {"SSL_CERT_FILE": ssl.get_default_verify_paths().cafile or "", **os.environ}
    assets.run(uv, "venv", "--python", sys.executable, path)
    assets.run(uv, "pip", "install", "--no-cache", "--python", path, requirement, env=env)


@pytest.mark.timeout(3600)
@pytest.mark.parametrize("kind", ["vllm", "sglang"])
def test_the_real_parser_accepts_them(kind, tmp_path):
    recorded = [line for file in COMMAND_LINES.glob("*") for line in file.read_text().splitlines()]
    assert recorded, "run scripts/test tests/stacks/test_big_models.py first"
    lines = [
        line[1:] for line in (*all_command_lines(), *map(json.loads, recorded)) if line[0] == kind
    ]
    wrong = [[*lines[0], "--no-such-flag"], [*lines[0], "--reasoning-parser", "no-such-parser"]]
    python = environment(f"{kind}=={RULES[kind].BUILDS['pip', 'gpu'].version}") / "bin/python"
    env = {"HOME": str(tmp_path), "PATH": os.defpath, "VLLM_TARGET_DEVICE": "cpu"}
    env |= dict.fromkeys(("HF_HUB_OFFLINE", "DO_NOT_TRACK"), "1")
    script = Path(__file__).with_name("parse.py")
    printed = assets.run(python, script, kind, input=json.dumps(lines + wrong), env=env)
    problems = json.loads(printed.splitlines()[-1])
    assert [(line, text) for line, text in zip(lines, problems, strict=False) if text] == []
    assert all(problems[len(lines) :]) and len(problems) == len(lines) + len(wrong)
    print(f"{kind} accepts {len(lines)} command lines")
