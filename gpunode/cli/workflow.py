"""`gpunode workflow` writes a GitHub Actions workflow for a stack."""

import re
import textwrap
from typing import TYPE_CHECKING, Annotated

import typer

from gpunode.cli.options import Stack, open_project
from gpunode.common.errors import GpunodeError
from gpunode.spec.providers import registry

if TYPE_CHECKING:
    from gpunode.control.project import Project

_SAFE = re.compile(r"[\w.][\w ./-]*")  # GitHub would run a ${{ }}, and match a * or a !
_INDENT = " " * 10
_WRITE_FILE = """\
if [[ ${secret} ]]; then
  export {variable}=$RUNNER_TEMP/{name}
  (umask 077 && printenv {secret} >"${variable}")
fi"""


def command(
    branch: Annotated[str, typer.Option(help="The branch whose stack file is applied.")] = "main",
    stack: Stack = None,
) -> None:
    """Write a GitHub Actions workflow that reviews, applies, parks and resumes the stack."""
    write(open_project(stack), branch)


def _cloud_lines() -> dict[str, str]:
    """Returns the lines of the workflow that hand each cloud its credentials."""
    specs = registry.specs().values()
    variables = [*sorted(spec.API_KEY.variable for spec in specs if spec.API_KEY), "HF_TOKEN"]
    files = [spec.CREDENTIALS_FILE for spec in specs if spec.CREDENTIALS_FILE]
    listed = [f"#   {name:<27} unless it is in the stack file" for name in variables]
    listed += [f"#   {file.secret:<27} the text of a {file.name}" for file in files]
    secrets = [*variables, *(file.secret for file in files)]
    passed = (f"{name}: ${{{{ secrets.{name} }}}}" for name in secrets)
    written = (_WRITE_FILE.format(**file._asdict()) for file in files)
    return {
        "cloud_secrets": "\n".join(listed),
        "cloud_environment": textwrap.indent("\n".join(passed), _INDENT),
        "cloud_files": textwrap.indent("\n".join(written), _INDENT),
    }


def write(project: "Project", branch: str) -> None:
    from gpunode.cli import scaffold

    folders = (project.folder, *project.folder.parents)
    if not (root := next((folder for folder in folders if (folder / ".git").exists()), None)):
        raise GpunodeError(f"{project.folder} is in no git repository; run git init")
    stack = project.full_name()
    values = {"folder": project.folder.relative_to(root).as_posix(), "branch": branch}
    for key, value in values.items():
        if not _SAFE.fullmatch(value):
            fix = "use letters, digits, spaces, dots, hyphens and slashes"
            raise GpunodeError(f"a workflow cannot name the {key} {value!r}; {fix}")
    title = "-".join(stack.split("/")[-2:])
    path = f".github/workflows/gpunode-{title}.yml"
    text = scaffold.template("workflow.yml", stack=stack, title=title, **values, **_cloud_lines())
    scaffold.write_new(root, {path: text}, "edit it, or delete it first")
    print(f"Wrote {root / path}. Its first lines name the secrets that it needs.")
