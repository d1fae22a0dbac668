"""Dynamic providers that do nothing. The first hands back properties from a file."""

import functools
import json
from pathlib import Path
from typing import Any

from pulumi import dynamic

Properties = dict[str, Any]


@functools.cache
def _saved() -> dict[str, dict[str, Properties]]:
    return dict(json.loads(Path("properties.json").read_text()))


class Nothing(dynamic.ResourceProvider):
    serialize_as_secret_always = False

    def check(self, _olds: Properties, _news: Properties) -> dynamic.CheckResult:
        return dynamic.CheckResult(dict(_saved()[_news["handover"]]["inputs"]), [])

    def diff(self, _id: str, _olds: Properties, _news: Properties) -> dynamic.DiffResult:
        return dynamic.DiffResult(changes=False)

    def create(self, props: Properties) -> dynamic.CreateResult:
        return dynamic.CreateResult(props["title"], dict(_saved()[props["title"]]["outputs"]))


class Bare(dynamic.ResourceProvider):
    serialize_as_secret_always = False

    def create(self, props: Properties) -> dynamic.CreateResult:
        return dynamic.CreateResult("bare", props)
