"""Holds Lambda's simulator and gpunode's client against Lambda's OpenAPI file.

    python -m tests.simulators.lambda_openapi openapi.json

No package has that file, so this is run by hand. It runs the client's tests, and checks each
request and reply that they cause. What is known to be newer than version 1.10.0 of August 2026, or
to come only from users' reports, is counted apart.
"""

import collections
import json
import re
import sys
from pathlib import Path
from unittest import mock

import jsonschema
import pytest

from tests.simulators.lambda_cloud import API, Lambda
from tests.simulators.server import Answer

_TESTS = Path(__file__).parents[1] / "clouds/providers/test_lambda.py"
_NEWER_KEYS = {"architecture", "page_token"}
_NEWER_CALLS = {("GET", f"{API}/filesystems")}
_UNDECLARED_CODES = {"global/rate-limited", "global/unknown", "global/not-found"}


def exchanges():
    """Returns the request, the status and the body of each reply in the client's tests."""
    found, serve = [], Lambda.serve

    def recorded(simulator, request):
        try:
            body = serve(simulator, request)
        except Answer as answer:
            found.append((request, answer.status, answer.body))
            raise
        found.append((request, 200, body))
        return body

    with mock.patch.object(Lambda, "serve", recorded):
        # In those tests the simulator answers nonsense, or as an older API did.
        if pytest.main(["-q", str(_TESTS), "-k", "not cannot_be_read and not nested"]):
            sys.exit("the client's tests fail")
    return found


def closed(schema):
    """Forbids the keys that the file does not name, but for those that are known to be newer."""
    if isinstance(schema, list):
        return [*map(closed, schema)]
    if not isinstance(schema, dict):
        return schema
    found = {key: closed(value) for key, value in schema.items()}
    if schema.get("type") == "object" and schema.get("properties"):
        found["properties"] = dict.fromkeys(_NEWER_KEYS, True) | found["properties"]
        found["additionalProperties"] = False
    return found


def _operation(description, request):
    paths = description["paths"]
    templates = (
        path for path in paths if re.fullmatch(re.sub("{.*}", "[^/]+", path), request.path)
    )
    path = request.path if request.path in paths else next(templates, request.path)
    return path, paths.get(path, {}).get(request.method.lower())


def _errors(description, part, value):
    schema = part["content"]["application/json"]["schema"]
    validator = jsonschema.Draft202012Validator(schema | {"components": description["components"]})
    return [f"{error.json_path}: {error.message[:200]}" for error in validator.iter_errors(value)]


def verdict(description, request, status, body):
    """Returns `valid`, `undeclared`, or what is wrong, together with the call's name."""
    path, operation = _operation(description, request)
    name = f"{request.method} {path} {status}"
    if not operation:
        return name, "undeclared" if (request.method, path) in _NEWER_CALLS else "no such call"
    errors, sent = [], request.body
    if sent and path == f"{API}/instances/{{id}}":
        sent = {key: value for key, value in sent.items() if key != "tags"}  # which is newer
    if sent:
        errors += _errors(description, operation["requestBody"], sent)
    is_undeclared = isinstance(body, str) or status >= 500
    if not (
        is_undeclared := is_undeclared or body.get("error", {}).get("code") in _UNDECLARED_CODES
    ):
        declared = operation["responses"].get(str(status))
        errors += _errors(description, declared, body) if declared else ["no such status"]
    return name, "; ".join(errors) or ("undeclared" if is_undeclared else "valid")


def main(path):
    description = closed(json.loads(Path(path).read_text()))
    calls = (one for one in exchanges() if one[0].path.startswith(API))
    counts = collections.Counter(verdict(description, *one) for one in calls)
    for (name, found), count in sorted(counts.items()):
        print(f"{count:5} {name}: {found}")
    return any(found not in ("valid", "undeclared") for _, found in counts)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) if len(sys.argv) == 2 else __doc__)
