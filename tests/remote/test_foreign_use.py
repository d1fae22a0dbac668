"""A new container's GPUs are judged by what its own shell says of them."""

import subprocess
from types import SimpleNamespace

import pytest

from gpunode.remote import foreign_use
from tests.support import gpus

FULL = "echo '46068, 45500'; echo '46068, 600'"


def problem(folder, nvidia_smi, has_our_user=False):
    programs = {"nvidia-smi": nvidia_smi, "id": f"exit {int(not has_our_user)}"}
    for name, script in programs.items():
        if script:
            gpus.put(SimpleNamespace(root=folder), name, f"#!/bin/sh\n{script}\n")

    def run(command, stdin):
        options = {"env": {"PATH": str(folder)}, "capture_output": True, "text": True}
        done = subprocess.run(f"/bin/{command}", input=stdin, **options)
        return done.returncode, (done.stderr + done.stdout).splitlines()

    return foreign_use.problem(SimpleNamespace(run=run))


def test_any_of_the_gpus_counts(tmp_path):
    assert problem(tmp_path, FULL) == "others on its host hold 45468 of its GPU's 46068 MiB"


def test_memory_that_our_engines_may_hold_is_no_reason_to_delete_a_machine(tmp_path):
    assert problem(tmp_path, FULL, has_our_user=True) is None


@pytest.mark.parametrize(
    "nvidia_smi",
    [
        "echo '81559, 78000'",
        "echo '8192, 7000'",  # a card that also shows its owner's desktop
        "echo '[N/A], [N/A]'",
        "echo 'Failed to initialize NVML: Unknown Error'; exit 255",
        None,
    ],
)
def test_a_gpu_that_is_free_or_cannot_be_read_passes(tmp_path, nvidia_smi):
    assert problem(tmp_path, nvidia_smi) is None
