"""Holds RunPod's simulator and gpunode's client against the OpenAPI file of its REST API v2.

    python -m tests.simulators.runpod_openapi openapi.yaml

No package has that file, so this is run by hand. RunPod publishes it as `spec/openapi.yaml` in its
repository typescript-api-sdk. This runs the client's tests, and checks each request and reply that
they cause. A file from before September 2026 lacks paging, `entrypoint` and `cmd`.
"""

import collections
import re
import sys
from pathlib import Path
from unittest import mock

import jsonschema
import pytest
import yaml

from tests.simulators.runpod import RunPod
from tests.simulators.server import Answer

_FOLDER = Path(__file__).parents[1] / "clouds"
_TESTS = [_FOLDER / f"providers/test_runpod{part}.py" for part in ("", "_storage")]
_TESTS.append(_FOLDER / "lifecycle/test_power.py")
# RunPod documents a start without a GPU, but the file has no way to show one.
_ON_PURPOSE = "gpu.count: 0 is less than"


def exchanges():
    """Returns each request to the REST API in the client's tests, with its answer."""
    found, serve = [], RunPod.serve

    def recorded(simulator, request):
        try:
            serve(simulator, request)
        except Answer as answer:
            found.append((request, answer))
            raise

    with mock.patch.object(RunPod, "serve", recorded):
        if pytest.main(["-q", *map(str, _TESTS), "-k", "runpod and not fault_in_any_call"]):
            sys.exit("the client's tests fail")
    return [(request, answer) for request, answer in found if request.path.startswith("/v2/")]


class Description:
    def __init__(self, path):
        self._whole = yaml.safe_load(Path(path).read_text())

    def _followed(self, part):
        kind, _, name = part.get("$ref", "").removeprefix("#/components/").partition("/")
        return self._whole["components"][kind][name] if name else part

    def _errors(self, schema, value):
        whole = schema | {"components": self._whole["components"]}
        errors = jsonschema.Draft202012Validator(whole).iter_errors(value)
        return [re.sub(r"\[\d+]", "[]", f"{e.json_path}: {e.message[:150]}") for e in errors]

    def _query_errors(self, operation, query):
        declared = {p["name"]: p for p in map(self._followed, operation.get("parameters", ()))}
        errors = [f"no parameter {name}" for name in query.keys() - declared.keys()]
        for name in query.keys() & declared.keys():
            read = {"array": lambda text: text.split(","), "integer": int}
            schema = declared[name]["schema"]
            errors += self._errors(schema, read.get(schema.get("type"), str)(query[name]))
        return errors

    def _reply_errors(self, operation, answer):
        responses = operation["responses"]
        declared = responses.get(str(answer.status), responses["default"])
        if not (content := self._followed(declared).get("content")):
            return ["it has a body"] if answer.body else []
        kind = answer.headers.get("Content_Type", "application/json")
        if kind not in content:
            return [f"it is {kind}"]
        return self._errors(content[kind]["schema"], answer.body)

    def verdict(self, request, answer):
        """Returns the call's name, and what is wrong with it."""
        paths = self._whole["paths"]
        path = next(p for p in paths if re.fullmatch(re.sub("{.*?}", "[^/]+", p), request.path))
        operation = paths[path][request.method.lower()]
        errors = self._query_errors(operation, request.query)
        if request.body:
            schema = operation["requestBody"]["content"]["application/json"]["schema"]
            errors += self._errors(schema, request.body)
        # What a proxy answers in its place is not in the file.
        if answer.status < 400 or "detail" in answer.body:
            errors += self._reply_errors(operation, answer)
        errors = [error for error in errors if _ON_PURPOSE not in error]
        return f"{request.method} {path} {answer.status}", "; ".join(sorted(set(errors)))


def main(path):
    description = Description(path)
    counts = collections.Counter(description.verdict(*one) for one in exchanges())
    for (name, errors), count in sorted(counts.items()):
        print(f"{count:5} {name}: {errors or 'valid'}")
    return any(errors for _, errors in counts)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) if len(sys.argv) == 2 else __doc__)
