"""The stack files that a user may copy: the examples, those of `init`, and those in the docs."""

import re

import yaml

from gpunode.spec.stack import Group
from tests.support.stacks import REPOSITORY

PAGES = [REPOSITORY / "README.md", *sorted(REPOSITORY.glob("docs/*.md"))]
SECRETS = ("sudo", "registry_token", "deploy_token", "join_token")
_OF_OTHER_PROGRAMS = {"clouds", "scrape_configs"}
_USUAL = {
    "machine": {"provider": "hyperstack", "region": "CANADA-1", "gpu": "L40"},
    "engines": {"ollama": {"model": "m"}},
}
_WITH_OWN_KEYS = {"machine": {"provider": "vast", "gpu": "RTX 4090"}}  # it needs no `enforced_by`


def _keys(content):
    """A page may show a whole file, some of its keys, groups, or keys of one group."""
    content = content.get("config", content)
    keys = {k.removeprefix("gpunode:"): v for k, v in content.items() if k.startswith("gpunode:")}
    rest = {key: value for key, value in content.items() if not key.startswith("gpunode:")}
    if rest and all(isinstance(group, dict) and "machine" in group for group in rest.values()):
        return keys | {"groups": rest}
    assert set(rest) <= {field.alias or name for name, field in Group.model_fields.items()}, rest
    group = _USUAL | (_WITH_OWN_KEYS if {"limits", "scale"} & set(rest) else {}) | rest
    return {"groups": {"chat": group}} | ({"router": {}} if "scale" in rest else {}) | keys


def stack_files():
    """Each one's keys, by where it is."""
    paths = sorted(REPOSITORY.glob("examples/*.yaml"))
    paths += [REPOSITORY / f"gpunode/cli/templates/{name}.yaml" for name in ("local", "ssh")]
    paths += sorted(REPOSITORY.glob("gpunode/clouds/providers/*/stack.yaml"))
    texts = {str(path.relative_to(REPOSITORY)): path.read_text() for path in paths}
    for page in PAGES:
        blocks = re.findall(r"```yaml\n(.*?)```", page.read_text(), re.DOTALL)
        texts |= {f"{page.name}, block {number}": text for number, text in enumerate(blocks, 1)}
    contents = {title: yaml.safe_load(text) for title, text in texts.items()}
    return {title: _keys(c) for title, c in contents.items() if not set(c) & _OF_OTHER_PROGRAMS}


def commands(page, heading):
    """The shell blocks under that heading of a page in `docs`, as one script."""
    parts = re.split(r"^## (.*)\n", (REPOSITORY / "docs" / page).read_text(), flags=re.MULTILINE)
    text = parts[parts.index(heading) + 1]
    return "".join(re.findall(r"```sh\n(.*?)```", text, re.DOTALL))


def provide(keys, folder):
    """The files of the user's own that a stack file names."""
    for group in keys["groups"].values():
        for step in group.get("steps", {}).values():
            if "upload" in step:
                (folder / step["upload"]["from"]).touch()
