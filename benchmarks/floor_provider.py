"""A dynamic provider that does nothing, but hand back outputs that it was given in a file."""

import functools
import json
from pathlib import Path
from typing import Any

from pulumi import dynamic

Properties = dict[str, Any]


@functools.cache
def _outputs() -> dict[str, Properties]:
    return dict(json.loads(Path("outputs.json").read_text()))


class Nothing(dynamic.ResourceProvider):
    serialize_as_secret_always = False

    def diff(self, _id: str, _olds: Properties, _news: Properties) -> dynamic.DiffResult:
        return dynamic.DiffResult(changes=False)

    def create(self, props: Properties) -> dynamic.CreateResult:
        return dynamic.CreateResult(props["title"], props | _outputs()[props["title"]])
