"""The `arb` command. Each subcommand is a file beside this one, imported only when called."""

import importlib
import os
from functools import partial
from typing import Any

import click

from allreduce_bench import __version__
from allreduce_bench.commands.completion import complete
from allreduce_bench.errors import ArbError, InputError, guard
from allreduce_bench.render.notes import showing_notes
from allreduce_bench.render.terminal import spelled

COMMANDS = {
    "run": "Measure real allreduces beside the library's own.",
    "tune": "Find the library's fastest algorithms; write settings that use them.",
    "exec": "Run an unedited torch program with arb in place of Gloo.",
    "sim": "Predict the same cases from a model, at any scale.",
    "check": "Prove a schedule correct; show its steps and traffic.",
    "topo": "Show, draw or probe a topology.",
    "report": "Aggregate run folders, CSV files and other tools' logs.",
    "compare": "Say what changed beyond noise; exit 1 on a regression.",
    "list": "List algorithms, topologies and faults.",
    "examples": "Copy the manual's configs and examples here.",
    "doctor": "Try what works on this machine; give the fix for the rest.",
}
# The values of these flags must be UTF-8. Other flags may name files, whose names can be any bytes.
_TEXT_OF_ROWS = ("label", "algo", "where", "baseline", "title")


class _Text(click.ParamType):
    """A click type that reads a value as UTF-8 in any locale, because results files are UTF-8."""

    name = "text"

    def convert(self, value: str, param: click.Parameter | None, ctx: click.Context | None) -> str:
        try:
            return value.encode(errors="surrogateescape").decode()
        except UnicodeError:
            self.fail(f"{str(os.fsencode(value))[1:]} is not UTF-8; write it in UTF-8", param, ctx)


class _Context(click.Context):
    """A click context that replaces the characters in help text that the terminal cannot show."""

    def get_help(self) -> str:
        return spelled(super().get_help())


class _Commands(click.Group):
    """This group imports a subcommand only when it is used, so that `arb --help` is quick."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        command = importlib.import_module(f"{__package__}.{cmd_name}").command
        command.context_class = _Context
        for flag in command.params:
            if flag.name in _TEXT_OF_ROWS:
                flag.type = _Text()
            if not isinstance(flag.type, click.Choice | click.Path):
                flag.shell_complete = partial(complete, flag)
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(COMMANDS.items()))

    def invoke(self, ctx: click.Context) -> Any:
        """Run the subcommand, report any error, and return the exit code.

        Errors are caught here because click would turn a socket's broken pipe into a silent exit 1.
        """
        return guard(lambda: click.Group.invoke(self, ctx))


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


def run(arguments: list[str]) -> int | None:
    """Run one command line, and return the command's exit code, which may be None."""
    try:
        with showing_notes():
            return arb.main(arguments, "arb", standalone_mode=False)
    except click.ClickException as error:
        raise InputError(error.format_message()) from None
    except click.Abort:
        raise ArbError("interrupted") from None
