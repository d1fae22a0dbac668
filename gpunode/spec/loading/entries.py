"""Says which entry of a `machine` list each problem is due to.

A stack with lists is checked in several passes. Pass N gives each group the entry N of its list.
"""

from collections.abc import Mapping, Sequence

from gpunode.spec.loading.problems import Finding, Problems


def _placed(finding: Finding, entry: int, provider: str, is_common: bool) -> Finding:
    path = finding.path
    if path[2:3] == ("machine",):
        return finding._replace(path=(*path[:3], entry, *path[3:]))
    if is_common:
        return finding
    return finding._replace(text=f"for machine[{entry}] on {provider}, {finding.text}")


def merge(
    passes: Sequence[Problems], providers: Mapping[str, Sequence[str]], problems: Problems
) -> None:
    """Adds what the passes have found to `problems`. `providers` has each group's entries."""
    for entry, found in enumerate(passes):
        for finding in found.findings:
            path = finding.path
            group = str(path[1]) if len(path) > 1 and path[0] == "groups" else ""
            if len(entries := providers.get(group, ())) < 2:
                problems.take(finding)
            elif entry < len(entries):
                is_common = all(finding in other.findings for other in passes[: len(entries)])
                problems.take(_placed(finding, entry, entries[entry], is_common))
