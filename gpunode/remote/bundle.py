"""The code that runs on a node, as one zip."""

import functools
import io
import threading
import zipfile
from pathlib import Path

import gpunode.node

_packing = threading.Lock()  # all nodes' threads ask at once


def archive() -> bytes:
    with _packing:
        return _packed()


@functools.cache
def _packed() -> bytes:
    folder, buffer = Path(gpunode.node.__file__).parent, io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as bundle:
        bundle.writestr("gpunode/__init__.py", "")
        for path in sorted(folder.rglob("*.py")):
            bundle.writestr(
                f"gpunode/node/{path.relative_to(folder).as_posix()}", path.read_bytes()
            )
    return buffer.getvalue()
