"""This module runs in each torch process under `arb exec`, and gives Gloo groups arb's backend.

torch is still being imported when `install` runs. So arb's backend, which needs torch, is loaded
only when the program makes its first group.
"""

import os
import sys
import weakref
from typing import TYPE_CHECKING, Any

from allreduce_bench.runtime import torch_private
from allreduce_bench.runtime.api import exec_reports
from allreduce_bench.runtime.api.exec_reports import Calls, NotReplaced, Replaced
from allreduce_bench.runtime.api.exec_summary import Report, added_up, summary
from allreduce_bench.runtime.exits import at_forked_exit
from allreduce_bench.runtime.torch_private import NewGroup

if TYPE_CHECKING:
    from allreduce_bench.runtime.stats import Totals

_NAME = "arb"  # what the `name()` method of arb's backend returns


class _Reporter:
    """This class sends one process's reports to `arb exec`.

    If rank 0 cannot reach `arb exec`, as on another host, rank 0 keeps its reports and prints the
    summary itself as it exits.
    """

    def __init__(self, is_rank_0: bool) -> None:
        self.pid = os.getpid()
        self._told: set[Replaced | NotReplaced] = set()
        self._unsent: list[Report] = []
        if is_rank_0:  # finalizers run newest first, so every group ends before this one runs
            weakref.finalize(self, self._print_unsent)
            at_forked_exit(self._print_unsent)

    def tell_once(self, report: Replaced | NotReplaced) -> None:
        if report not in self._told:
            self._told.add(report)
            self.tell(report)

    def tell(self, *reports: Report) -> None:
        if not exec_reports.send(*reports):
            self._unsent += reports

    def _print_unsent(self) -> None:
        if self._unsent and os.getpid() == self.pid:
            print("\n".join(summary(self._unsent)), file=sys.stderr, flush=True)
            self._unsent.clear()


_reporter: _Reporter | None = None


def install(c10d: Any) -> None:
    """Replace Gloo in torch's module `distributed_c10d`, which has just been imported."""
    torch_private.replace_gloo(c10d, _create, _python_half_of)


def _create(new: NewGroup) -> Any:
    """Return the backend for a group that asks for Gloo, or None if Gloo must stay."""
    global _reporter
    if _reporter is None or _reporter.pid != os.getpid():
        _reporter = _Reporter(new.global_rank(new.group_rank) == 0)
    try:
        return _create_and_report(new, _reporter)
    except Exception:  # without this report, the summary would say that no process used Gloo
        _reporter.tell_once(NotReplaced(os.getpid(), "making a process group raised an error"))
        raise


def _create_and_report(new: NewGroup, reporter: _Reporter) -> Any:
    try:
        from allreduce_bench.runtime import stats
        from allreduce_bench.runtime.api import torch_group
    except ImportError as error:
        cause = f"{sys.executable} cannot load arb ({error}); install arb for that Python"
        reporter.tell_once(NotReplaced(os.getpid(), cause))
        return None
    if (outsider := _rank_on_plain_gloo(new)) is not None:
        cause = (
            f"rank {new.global_rank(outsider)} did not load arb; start every rank under arb exec"
        )
        reporter.tell_once(NotReplaced(os.getpid(), cause))
        return None
    stats.on_group_end = _report_calls
    backend = torch_group.create_backend(new)
    if (half := _python_half_of(backend)) is None:
        cause = "a rank could not build arb's backend; see arb doctor torch-backend"
        reporter.tell_once(NotReplaced(os.getpid(), cause))
    else:
        hosts = len(set(half.joined.placement.host_of))
        rank = new.global_rank(new.group_rank)
        reporter.tell_once(Replaced(os.getpid(), rank, new.group_size, hosts))
    return backend


def _rank_on_plain_gloo(new: NewGroup) -> int | None:
    """Return a rank of the new group that runs without arb, or None if all ranks have arb.

    A rank without arb starts to connect by plain Gloo, and would never join an arb group. A rank
    with arb first sets a key, its mark, in the group's store. This function waits for the marks in
    rank order, so all ranks with arb get the same answer. It raises DistBackendError on a timeout.
    """
    import torch.distributed as dist

    from allreduce_bench.runtime.rendezvous import poll

    marks = [f"arb/exec/{rank}" for rank in range(new.group_size)]
    new.store.set(marks[new.group_rank], "")
    absent = 0  # all ranks below this one have left their mark

    def is_decided() -> bool:
        nonlocal absent
        if new.store.check(marks):
            return True
        while absent < len(marks) and new.store.check([marks[absent]]):
            absent += 1
        return absent == len(marks) or is_outsider(absent)

    def is_outsider(rank: int) -> bool:
        has_begun_gloo = new.store.check([torch_private.gloo_key_of(rank)])
        return has_begun_gloo and not new.store.check([marks[rank]])

    seconds = new.timeout.total_seconds()
    if not poll(is_decided, seconds):
        raise dist.DistBackendError(
            f"arb: rank {absent} did not join the group within the timeout of {seconds:g} s"
        )
    return None if new.store.check(marks) else absent


def _python_half_of(backend: Any) -> Any:
    """Return the `torch_group.BackendState` behind a torch backend, or None if it is not arb's."""
    if backend.name() != _NAME:
        return None
    from allreduce_bench.runtime.api import torch_build

    return torch_build.load().group_of(backend)


def _report_calls(totals: "Totals") -> None:
    """Send `arb exec` the counts, sizes and times of the calls of a group that has ended."""
    from allreduce_bench.runtime.stats import GLOOS_OWN

    calls = []
    for line, (count, seconds) in totals.items():
        transport = "" if line.plan == GLOOS_OWN else line.transport
        calls.append(Calls(line.collective, transport, count, count * line.bytes, seconds))
    assert _reporter
    _reporter.tell(*added_up(calls))
