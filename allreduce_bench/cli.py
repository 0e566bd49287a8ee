"""The `arb` command. Each subcommand is a folder of commands/, imported only when called."""

import importlib
import os
import sys

import click

from allreduce_bench import __version__
from allreduce_bench.errors import ArbError, InputError, guard

COMMANDS = {
    "run": "Measure real allreduces beside the library's own.",
    "sim": "Predict the same cases from a model, at any scale.",
    "check": "Prove a schedule correct; show its steps and traffic.",
    "topo": "Show, draw or probe a topology.",
    "report": "Aggregate run folders, CSV files and other tools' logs.",
    "compare": "Say what changed beyond noise; exit 1 on a regression.",
    "list": "List algorithms, topologies and faults.",
    "doctor": "Try what works on this machine; give the fix for the rest.",
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        return importlib.import_module(f"{__package__}.commands.{cmd_name}.command").command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(COMMANDS.items()))


@click.group(
    cls=_Commands,
    context_settings={"help_option_names": ["-h", "--help"]},
    invoke_without_command=True,
)
@click.version_option(__version__, prog_name="arb")
@click.pass_context
def arb(ctx: click.Context) -> None:
    """Prove, simulate, run and break allreduce algorithms."""
    if ctx.invoked_subcommand is None:
        click.echo(ctx.get_help())


def invoke(arguments: list[str]) -> int:
    """Run one command line and return its exit code. A command returns its code, or None."""

    def run() -> int:
        try:
            return arb.main(arguments, "arb", standalone_mode=False) or 0
        except click.ClickException as error:
            raise InputError(error.format_message()) from None
        except click.Abort:
            raise ArbError("interrupted") from None

    return guard(run)


def main() -> None:
    # One thread per process: ranks must not compete with their own thread pools, and a process
    # with threads can neither fork safely nor enter a user namespace.
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    sys.exit(invoke(sys.argv[1:]))
