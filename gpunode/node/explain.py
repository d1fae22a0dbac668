"""Says what an engine's or a loader's fatal log line means, and what to do about it."""

from __future__ import annotations

import re
from collections.abc import Iterable

from gpunode.node.errors import StepError
from gpunode.node.job import Command, Job

_MEANINGS = {
    r"error while loading shared libraries: ([^:\s]+)": (
        "the library {0} is missing; install the package that has it, or use install: conda"
    ),
    r"version .((?:GLIBC|GLIBCXX|CXXABI)_[\d.]+)' not found": (
        "the program needs {0}, which is newer than this system; use install: conda or source"
    ),
    r"Exec format error": "the program was built for another architecture; check its url or path",
    r"Driver/library version mismatch": (
        "the NVIDIA driver was upgraded under the loaded module; reboot the node"
    ),
    r"Failed to initialize NVML: Unknown Error": "the container lost its GPU; create it again",
    r"couldn't communicate with the NVIDIA driver": (
        "the NVIDIA module is not loaded; check the kernel headers and Secure Boot, then reboot"
    ),
    r"driver version is insufficient|driver on your system is too old": (
        "the NVIDIA driver is too old for this build; upgrade it, or pin an older version"
    ),
    r"no kernel image is available": (
        "this build lacks the GPU's generation; pin another version, or use install: source"
    ),
    r"system not yet initialized": "this NVSwitch machine needs nvidia-fabricmanager running",
    r"failed to initialize CUDA": "CUDA did not start; check nvidia-smi on the node",
    r"cudaMalloc failed|CUDA out of memory|CUDA error: out of memory": (
        "the model does not fit in GPU memory; lower context, or pick a smaller quantization"
    ),
    r"requires more system memory": "the model does not fit in memory; pick a smaller one",
    r"unknown model architecture": "this engine version does not know the model; raise version",
    r"invalid magic|error loading model|failed to load model|unable to load model": (
        "the model file is damaged, is not a GGUF file, or does not fit; check the model"
    ),
    r"couldn't bind HTTP server socket|address already in use": (
        "its port is taken; stop what listens there, or set access.port or engine_port"
    ),
    r"error: invalid argument: (\S+)|error while handling argument \"([^\"]+)\"": (
        "the engine does not accept {0}; correct args"
    ),
    r"Error: mkdir .*permission denied": (
        "the engine's user cannot use its folders; let it enter every parent of models_dir"
    ),
    r"no space left on device": "the disk is full; free some space or set models_dir",
    r"(?:llama-server|llama runner) process has terminated": (
        "the model's process ended; lower context, or pick a smaller model"
    ),
}


def first_fatal(lines: Iterable[str]) -> str | None:
    """The first line is the cause; later ones tend to be its consequences."""
    for line in lines:
        for pattern, meaning in _MEANINGS.items():
            if match := re.search(pattern, line, re.IGNORECASE):
                found = [group for group in match.groups() if group]
                return f"{meaning.format(*found)} (log: {line.strip()[:300]})"
    return None


def run_once(job: Job, command: Command) -> None:
    """Prove that a freshly installed program starts, as the user who will run it."""
    # No Ollama server answers on this port, so `ollama --version` speaks of the binary alone.
    env = {"HOME": str(job.layout.engine_home), "OLLAMA_HOST": "127.0.0.1:1"}
    status, tail = job.attempt(command, env=env, account=job.layout.engine_account(), timeout=120)
    if status:
        reason = first_fatal(tail) or (tail[-1] if tail else f"exit status {status}")
        raise StepError(f"{command[0]} does not run: {reason}", tail)
