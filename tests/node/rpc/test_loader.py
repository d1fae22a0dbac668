"""A real Python runs a module from a zip on its standard input."""

import io
import marshal
import subprocess
import sys
import zipfile

import pytest

from gpunode.node.rpc import loader

_MODULE = """
import marshal, pathlib
def main(archive, bytecode):
    print("{word}")
    pathlib.Path("compiled").write_bytes(marshal.dumps(bytecode))
"""


@pytest.fixture
def run(tmp_path):
    def run(word):
        with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
            archive.write(loader.__file__, "gpunode/node/rpc/loader.py")
            archive.writestr("greeting.py", _MODULE.format(word=word))
        sent = loader.payload(buffer.getvalue(), "greeting", str(tmp_path / "compiled"))
        command = [sys.executable, *loader.OPTIONS]
        return subprocess.check_output(command, input=sent, cwd=tmp_path).decode().split()[-1]

    return run


def swap_in(path, word, python=sys.version):
    """Changes the saved bytecode alone, which shows whether it is what runs."""
    _, crc, _ = loader.read_bytecode(str(path))["greeting.py"]
    code = marshal.dumps(compile(_MODULE.format(word=word), "greeting.py", "exec"))
    path.write_bytes(marshal.dumps({"greeting.py": (python, crc, code)}))


def test_saved_bytecode_runs_only_for_the_same_source_and_python(run, tmp_path):
    assert run("first") == "first"
    swap_in(tmp_path / "compiled", "saved")
    assert run("first") == "saved"
    assert run("edited") == "edited"
    swap_in(tmp_path / "compiled", "saved", python="another")
    assert run("edited") == "edited"


@pytest.mark.parametrize(
    "content", [b"", b"\0" * 99, marshal.dumps(7), marshal.dumps({"a": 1})[:4]]
)
def test_a_damaged_file_is_passed_over(run, tmp_path, content):
    (tmp_path / "compiled").write_bytes(content)
    assert run("first") == "first"
