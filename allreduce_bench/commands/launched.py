"""Commands that start ranks, or are ranks."""

from typing import NoReturn

import click

from allreduce_bench.errors import InputError


class LaunchedCommand(click.Command):
    """Under a launcher, a bad flag is reported once and not by every rank."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except click.UsageError as error:
            from allreduce_bench.launch.start import start

            def refuse(message: str = error.format_message()) -> NoReturn:
                raise InputError(message) from None

            ctx.exit(start(refuse, lambda job, allocation: InputError.exit_code))
