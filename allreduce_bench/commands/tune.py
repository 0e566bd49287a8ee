"""This module reads the flags of `arb tune`."""

from functools import partial
from pathlib import Path
from typing import Any

import click

from allreduce_bench.bench.launch.allocation import Allocation
from allreduce_bench.commands.flags import FLAGS, TRACING, LaunchedCommand, flags
from allreduce_bench.errors import InputError
from allreduce_bench.render.progress import progress_bar
from allreduce_bench.render.terminal import tell
from allreduce_bench.render.tune import print_tuning
from allreduce_bench.studies.launched import start
from allreduce_bench.studies.options import PARAMETERS, Options, load_options
from allreduce_bench.studies.tune.job import tune, tune_from_stored

_UNUSED = (*TRACING, *PARAMETERS, "size-classes", "within", "no-replan")


@click.command("tune", cls=LaunchedCommand)
@flags(*(name for name in FLAGS if name not in _UNUSED))
@click.option("--resume", metavar="DIR", help="Go on with the tuning in this folder.")
@click.option(
    "--from", "stored", is_flag=True, help="Take the rows of the RUNs, and measure nothing."
)
@click.option(
    "--assume-commutative",
    is_flag=True,
    help="Also write rules that are wrong for non-commutative operators.",
)
@click.argument("paths", nargs=-1, type=Path, metavar="[RUN...]")
def command(stored: bool, paths: tuple[Path, ...], assume_commutative: bool, **given: Any) -> int:
    """Find the library's fastest algorithms, and write rules for them to tuning.env.

    Sizes default to 4..64M:4, except on an emulated network. A rule must hold in both modes.
    --runs is the number of launches that each rule is based on, by default 3.

    \b
    arb tune --backend mpi --ranks 4 --out tuned && . tuned/tuning.env
    mpirun arb tune --out tuned-64
    arb tune --from tuned-64 tuned-128 --out tuned
    """

    def read() -> Options:
        options = load_options(given)
        if options.trace or options.explain:
            raise InputError("arb tune has no timelines; leave trace and explain to `arb run`")
        if options.size_classes:
            raise InputError("arb tune has no size classes; leave size_classes to `arb run`")
        if stored != bool(paths):
            raise InputError("name the runs after --from, as `arb tune --from RUN… --out DIR`")
        if stored and (unused := [*options.flags, *filter(given.get, ("csv", "resume"))]):
            raise InputError(
                f"--from measures nothing, so --{unused[0].replace('_', '-')} has no use"
            )
        return options

    def body(options: Options, allocation: Allocation) -> int:
        if stored:
            tuning = tune_from_stored(paths, options.out, assume_commutative, tell)
        else:
            tuning = tune(options, allocation, assume_commutative, partial(progress_bar, None))
        print_tuning(tuning, has_table=options.csv != "-")
        return 0

    return start(read, body, given["resume"])
