import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest

from gpunode.router import parts
from gpunode.router.nodes import replica
from tests.router.rig import Rig


@pytest.fixture
def rig(tmp_path, monkeypatch):
    monkeypatch.setattr(parts, "_READ_SECONDS", 0.2)
    monkeypatch.setattr(replica, "_PAUSE_IF_READY", 0.2)
    monkeypatch.setattr(replica, "_PAUSE_IF_NOT", 0.02)
    with contextlib.closing(Rig(tmp_path)) as rig:
        yield rig


@pytest.fixture
def threads():
    with ThreadPoolExecutor(16) as pool:
        yield pool
