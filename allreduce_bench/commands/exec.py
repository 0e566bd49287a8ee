"""`arb exec`."""

import click

from allreduce_bench.errors import InputError
from allreduce_bench.render.exec import print_execution
from allreduce_bench.studies.exec import execute


@click.command("exec", context_settings={"allow_interspersed_args": False})
@click.argument("words", nargs=-1, type=click.UNPROCESSED, metavar="-- COMMAND...")
def command(words: tuple[str, ...]) -> int:
    """Run COMMAND so that every torch process in it that asks for Gloo gets arb.

    The program needs no change. At the end, a summary of its collectives goes to stderr. Exits with
    the code of COMMAND.

    \b
        arb exec -- torchrun --nproc-per-node 4 train.py
    """
    if not words or not words[0]:
        raise InputError("name a command, as in: arb exec -- torchrun --nproc-per-node 4 train.py")
    done = execute(words)
    print_execution(done)
    return done.code
