"""This module prints the summary of `arb exec` once its command has ended."""

import contextlib

from allreduce_bench.errors import ClosedPipe
from allreduce_bench.render.terminal import tell
from allreduce_bench.runtime.api.exec_reports import Replaced
from allreduce_bench.runtime.api.exec_summary import summary
from allreduce_bench.studies.exec import Execution
from allreduce_bench.units import format_time


def print_execution(done: Execution) -> None:
    """Print on stderr which processes got arb, what their calls were, and the command's time.

    If a launcher such as srun started `arb exec` once for each task, only task 0 and the task that
    ran rank 0 print anything.
    """
    has_rank_0 = any(isinstance(each, Replaced) and each.rank == 0 for each in done.reports)
    if done.is_later_task and not has_rank_0:
        return
    took = f"The command took {format_time(done.seconds)}."
    if done.reports:
        lines = [*summary(done.reports), took]
    elif done.names_remote_launcher:
        lines = [f"arb: {took} If its ranks on other hosts used Gloo, rank 0 prints the summary."]
    else:
        lines = [f"arb: no process used Gloo on this host, so nothing was replaced here. {took}"]
    with contextlib.suppress(ClosedPipe):  # the exit code must stay the command's
        tell("\n".join(lines))
