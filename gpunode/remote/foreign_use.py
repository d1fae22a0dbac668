"""Finds GPUs of a new container whose memory is held from outside it."""

import re

from gpunode.common.host import ENGINE_USER
from gpunode.remote.ssh.link import Link

# A GPU that nobody uses lacks a few hundredths, and vLLM asks for nine tenths.
_MOST_SHARE, _MOST_MIB = 0.1, 2048
# Our services may have come back from a volume. They have their user before they take memory.
_SCRIPT = f"""\
nvidia-smi --query-gpu=memory.total,memory.free --format=csv,noheader,nounits &&
  ! id {ENGINE_USER} >/dev/null 2>&1
"""


def problem(link: Link) -> str | None:
    """Describes the first such GPU. If the machine cannot tell, that is left to the preflight."""
    status, lines = link.run("sh", _SCRIPT)
    for line in [] if status else lines:
        if found := re.fullmatch(r"(\d+), *(\d+)", line.strip()):
            total, taken = int(found[1]), int(found[1]) - int(found[2])
            if taken > max(_MOST_SHARE * total, _MOST_MIB):
                return f"others on its host hold {taken} of its GPU's {total} MiB"
    return None
