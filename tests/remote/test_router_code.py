"""A router on a node restarts for a change of its own code, and for no other."""

import functools
import io
import shutil
import zipfile

import pytest

from gpunode.common.params.router import REQUIREMENTS
from gpunode.remote import router_code
from tests.support.stacks import REPOSITORY


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    ignored = shutil.ignore_patterns("__pycache__")
    shutil.copytree(REPOSITORY / "gpunode", tmp_path / "gpunode", ignore=ignored)
    monkeypatch.setattr(router_code, "_ROOT", tmp_path)
    monkeypatch.setattr(router_code, "_files", router_code._files.__wrapped__)
    imported = router_code._imported  # it depends on the source alone, and parsing that is slow
    monkeypatch.setattr(router_code, "_imported", functools.cache(lambda s: list(imported(s))))
    return tmp_path


def test_the_fingerprint_follows_what_the_router_runs(checkout):
    def changes(name, edit=lambda data: data + b"# more\n"):
        before, path = router_code.fingerprint(), checkout / name
        path.write_bytes(edit(path.read_bytes()))
        return router_code.fingerprint() != before

    for name in (REQUIREMENTS, "gpunode/router/server.py", "gpunode/remote/ssh/openssh.py"):
        assert changes(name)
        assert not changes(name, lambda data: data.replace(b"\n", b"\r\n"))
    for name in ("cli/app.py", "node/steps/serve.py", "remote/pool.py", "spec/stack.py"):
        assert not changes(f"gpunode/{name}")
    assert REQUIREMENTS in zipfile.ZipFile(io.BytesIO(router_code.archive())).namelist()
