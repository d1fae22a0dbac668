"""Reads and writes the metadata at the head of a GGUF file."""

from __future__ import annotations

import contextlib
import struct
from collections.abc import Iterator
from typing import IO, Any

from gpunode.common import Json

_NUMBERS = {
    0: "B",
    1: "b",
    2: "H",
    3: "h",
    4: "I",
    5: "i",
    6: "f",
    7: "?",
    10: "Q",
    11: "q",
    12: "d",
}
_STRING, _ARRAY = 8, 9
_TENSORS = "GGUF.tensor_count"
_LONGEST_STRING = 1 << 24
_ALIGNMENT = 32


def _number(file: IO[bytes], code: str) -> Any:
    return struct.unpack(f"<{code}", file.read(struct.calcsize(code)))[0]


def _value(file: IO[bytes], kind: int) -> Any:
    if kind == _STRING:
        return file.read(min(_number(file, "Q"), _LONGEST_STRING)).decode(errors="replace")
    if kind == _ARRAY:
        item, count = _number(file, "I"), _number(file, "Q")
        return [_value(file, item) for _ in range(count)]
    return _number(file, _NUMBERS[kind])


def read(file: IO[bytes], shape_only: bool = False) -> Json:
    """Returns the file's keys and values.

    A file that is not GGUF has none, and it is left to the engine to report that.
    """
    if file.read(4) != b"GGUF":
        return {}
    values: Json = {}
    try:
        _version, values[_TENSORS], count = (_number(file, code) for code in "IQQ")
        for _ in range(count):
            key = _value(file, _STRING)
            # The vocabulary takes megabytes, and as a rule comes after the shape.
            has_shape = f"{values.get('general.architecture')}.block_count" in values
            if shape_only and has_shape and key == "tokenizer.ggml.tokens":
                break
            values[key] = _value(file, _number(file, "I"))
    except (struct.error, KeyError):
        return {}
    return values


def tensor_names(file: IO[bytes], values: Json) -> Iterator[str]:
    """Yields the tensors' names. Call it right after `read`, since they follow the values."""
    with contextlib.suppress(struct.error):
        for _ in range(values[_TENSORS]):
            yield _value(file, _STRING)
            # Its sizes, its type and its offset.
            file.seek(8 * _number(file, "I") + 4 + 8, 1)


def without_tensors(texts: dict[str, str]) -> bytes:
    """Returns a whole file that holds these keys and nothing else."""

    def string(text: str) -> bytes:
        return struct.pack("<Q", len(data := text.encode())) + data

    head = b"GGUF" + struct.pack("<IQQ", 3, 0, len(texts))
    for key, text in texts.items():
        head += string(key) + struct.pack("<I", _STRING) + string(text)
    return head + bytes(-len(head) % _ALIGNMENT)
