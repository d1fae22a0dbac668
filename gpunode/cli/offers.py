"""`gpunode offers` prints what the clouds have in stock, for a stack or for one model."""

import dataclasses
import json
import sys
from typing import TYPE_CHECKING, Annotated

import typer

from gpunode.cli.options import AsJson, Stack, open_project
from gpunode.common import Json
from gpunode.common.errors import GpunodeError
from gpunode.spec.providers import registry

if TYPE_CHECKING:
    from gpunode.control.offers.of_model import Comparison


def command(
    groups: Annotated[list[str] | None, typer.Argument(help="All rented ones by default.")] = None,
    model: Annotated[
        str | None,
        typer.Option("--model", "-m", help="Compare all clouds for this model; needs no project."),
    ] = None,
    context: Annotated[int | None, typer.Option(help="The model's context, in tokens.")] = None,
    engine: Annotated[
        str | None, typer.Option(help="ollama, llamacpp, vllm or sglang; by the model by default.")
    ] = None,
    as_json: AsJson = False,
    stack: Stack = None,
) -> None:
    """Show what the stack file's groups could rent now, or the cheapest machines for a model."""
    if model is None:
        if context is not None or engine is not None:
            raise GpunodeError("--context and --engine belong to --model; add it, or remove them")
        _for_groups(groups or [], as_json, stack)
    elif not model.strip():
        raise GpunodeError("--model is empty; write a name such as qwen3:14b")
    elif groups:
        raise GpunodeError("--model looks at no group; write either groups or --model")
    else:
        _for_model(model, engine, context, as_json, stack)


def _for_groups(groups: list[str], as_json: bool, stack: str | None) -> None:
    from gpunode.cli import terminal
    from gpunode.control.offers import of_stack
    from gpunode.state.rental import dollars

    report = of_stack.by_group(open_project(stack).informed_plan()[1], groups)
    rows = []
    for group, answers in report.items():
        for entry, provider, offers, obstacle in answers:
            cloud = f"[{entry}] {provider}" if len(answers) > 1 else provider
            rows += [
                (
                    group,
                    cloud,
                    offer["machine"],
                    terminal.price(offer["usd_per_hour"]),
                    dollars(offer["download_usd"]),
                    "" if offer["within_cap"] else "above max_usd_per_hour",
                )
                for offer in offers
            ]
            if not offers:
                rows.append(
                    (group, cloud, "none" if obstacle else "nothing is in stock", "", "", obstacle)
                )
            if obstacle and as_json:
                print(f"{group}: {cloud}: {obstacle}", file=sys.stderr)
    if as_json:
        listed = {g: [o for answer in its for o in answer.offers] for g, its in report.items()}
        print(json.dumps(listed, indent=2))
    else:
        terminal.print_table(("GROUP", "CLOUD", "MACHINE", "AN HOUR", "DOWNLOAD", ""), rows)


def _config(stack: str | None) -> dict[str, str | None]:
    """Reads the stack's configuration, if there is one. Only a named stack must be readable."""
    from gpunode.control.project import config_values

    project = None
    try:
        project = open_project(stack)
        return config_values(project.config())
    except GpunodeError as error:
        if stack:
            raise
        if project:
            print(f"warning: the stack's keys are not used: {error}", file=sys.stderr)
        return {}


def _as_yaml(group: Json) -> str:
    """Writes a group as the manual does, with one line for each machine and engine."""
    import yaml

    def line(mapping: Json) -> str:
        return yaml.safe_dump(
            mapping, default_flow_style=True, sort_keys=False, width=2**20
        ).strip()

    lines = ["machine:"]
    for entry in group["machine"]:  # the user's group may have limits that park
        remark = "" if registry.spec_of(entry["provider"]).CAN_PARK else "  # cannot park"
        lines.append(f"  - {line(entry)}{remark}")
    lines += [f"volume: {line(group['volume'])}"] if "volume" in group else []
    engines = (f"  {kind}: {line(settings)}" for kind, settings in group["engines"].items())
    return "\n".join([*lines, "engines:", *engines])


def _print(found: "Comparison") -> None:
    from gpunode.cli import terminal
    from gpunode.state.rental import dollars

    print(found.needs, *(f"warning: {text}" for text in found.warnings), "", sep="\n")
    rows = [
        (
            row["provider"],
            row["gpus"],
            f"{row['gpu_memory_gib']:.0f} GiB",
            dollars(row["usd_per_hour"]),
            dollars(row["download_usd"]),
            row["machine"]
            + (f", with a volume of {row['volume']['size_gb']} GB" if row["volume"] else ""),
        )
        for row in found.offers
    ]
    if rows:
        terminal.print_table(("CLOUD", "GPU", "MEMORY", "AN HOUR", "DOWNLOAD", "MACHINE"), rows)
    for provider, reason in found.left_out.items():
        print(f"{provider}: {reason}")
    if rows:
        print("\n# Paste this into a group. The machines are tried in this order.")
        print(_as_yaml(found.group))


def _for_model(
    model: str, engine: str | None, context: int | None, as_json: bool, stack: str | None
) -> None:
    from gpunode.control.offers import of_model

    found = of_model.compare(model, engine, context, _config(stack))
    if as_json:
        print(json.dumps(dataclasses.asdict(found), indent=2, default=str))
    else:
        _print(found)
    if not found.offers:
        raise GpunodeError(
            "no cloud offers a machine that fits; try later, or with a smaller --context or model"
        )
