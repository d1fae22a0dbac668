"""Puts the commands together, in the order in which `--help` lists them."""

import typer

from gpunode.cli import (
    audit,
    chat,
    client,
    cost,
    cp,
    doctor,
    env,
    forget,
    init,
    logs,
    offers,
    park,
    restart,
    resume,
    review,
    router,
    ssh,
    status,
    tunnel,
    usage,
    watch,
    workflow,
)

app = typer.Typer(
    help="Use the nodes of a gpunode stack. Run it in the project, logged in as for pulumi.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # those would print local variables, and keys with them
    rich_markup_mode=None,
)

app.command("init")(init.command)
app.command("review")(review.command)
app.command("workflow")(workflow.command)
app.command("env")(env.command)
app.command("chat")(chat.command)
app.command("tunnel")(tunnel.command)
app.command("router")(router.command)
app.command("usage")(usage.command)
app.command("cost")(cost.command)
app.command("client")(client.command)
app.command("status")(status.command)
app.command("doctor")(doctor.command)
app.command("ssh")(ssh.command)
app.command("cp")(cp.command)
app.command("logs")(logs.command)
app.command("restart")(restart.command)
app.command("forget")(forget.command)
app.command("offers")(offers.command)
app.command("audit")(audit.command)
app.command("park")(park.command)
app.command("resume")(resume.command)
app.command("watch")(watch.command)
