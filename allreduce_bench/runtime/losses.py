"""Let the survivors of a failed group agree on which ranks are lost.

Each survivor appends a report to one log in the group's key-value store. The report shows that the
survivor is alive. It lists the ranks whose process the survivor has seen end, and the ranks whose
host no longer answers. A rank is lost only on such evidence, or if it has not reported within the
group's timeout. So the survivors wait for a rank that is still computing. The first survivor to
find every rank either reported or lost appends a verdict: the list of lost ranks. If several
verdicts are appended, the first one counts.
"""

import hashlib
import threading
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from concurrent import futures
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from allreduce_bench.errors import InputError, one_line
from allreduce_bench.runtime import codec, machine
from allreduce_bench.runtime.background import in_background
from allreduce_bench.runtime.collective import Broken
from allreduce_bench.runtime.heartbeats import Heartbeats

T = TypeVar("T")
# Hosts notice a dark link up to two seconds apart. A verdict waits this long for all their reports,
# because only together do they show which host is cut off.
_SETTLING = 2.5  # seconds
_LONGEST_PAUSE = 0.05  # seconds between two looks at the log


@dataclass(frozen=True)
class LossReport:
    """A survivor's report lists the ranks that it saw end, and those whose host went silent."""

    rank: int
    ended: frozenset[int] = frozenset()
    dark: frozenset[int] = frozenset()


@dataclass(frozen=True)
class LossVerdict:
    lost: tuple[int, ...]


def lost_by_evidence(reports: Mapping[int, LossReport], host_of: Sequence[int]) -> set[int]:
    """Return the ranks that count as lost, according to the survivors' `reports`.

    A rank is lost if a survivor saw it end. Also, for each dark (silent) link between two hosts,
    one of the hosts is lost with all its ranks. The host with the most dark links is dropped first.
    Ties go to a host from which no rank has reported; then to a host other than rank 0's, which
    usually holds the store; and then to the host with the fewest ranks.
    """
    lost = {rank for report in reports.values() for rank in report.ended}
    links = {
        frozenset((host_of[report.rank], host_of[peer]))
        for report in reports.values()
        for peer in report.dark
    }
    sizes, heard = Counter(host_of), {host_of[rank] for rank in reports}
    while links:
        counts = Counter(host for link in links for host in link)
        *_, worst = max(
            (count, host not in heard, host != host_of[0], -sizes[host], host)
            for host, count in counts.items()
        )
        lost |= {rank for rank, host in enumerate(host_of) if host == worst}
        links = {link for link in links if worst not in link}
    return lost


class Losses:
    """This class finds the lost ranks of a failed group, and connects the survivors again.

    Each rank has one such object, which keeps working after the group has failed.
    """

    def __init__(
        self,
        store: Any,
        token: str,
        rank: int,
        host_of: Sequence[int],
        pids: Mapping[int, int],
        heartbeats: Heartbeats,
    ) -> None:
        """Keep what is needed after a failure.

        `token` is a random string that is unique to the group. `host_of` gives each rank's host,
        and `pids` gives the process id of each rank on this host.
        """
        self._store, self.token, self._rank = store, token, rank
        self._host_of, self._pids, self._heartbeats = host_of, pids, heartbeats
        self._verdict: LossVerdict | None = None
        self._unanswered_pauses = 0  # since the store last answered

    def agree(self, timeout: float) -> list[int]:
        """Return the lost ranks. Every survivor gets the same list.

        Raise Broken if the group's store does not answer. A request to a store on a lost host
        blocks for minutes, so a background thread makes the requests.
        """
        if self._verdict is None:
            given_up = threading.Event()
            take_part = partial(self._take_part, self._open_store(), timeout, given_up)
            try:
                self._verdict = self._await(in_background(take_part))
            finally:
                given_up.set()
        return list(self._verdict.lost)

    def regroup(self, lost: Sequence[int], connect: Callable[[list[int], Any], T]) -> T:
        """Call `connect` to make a new group without the `lost` ranks, and return that group.

        `connect` gets the list of surviving ranks, and a store under a prefix that only they use.

        If a survivor seems to be lost meanwhile, `connect` gets `ARB_LINK_TIMEOUT` more seconds to
        finish, and then this raises Broken. The delay is needed because a rank that already has its
        new group closes the old one, and so looks as if it had ended.
        """
        import torch.distributed as dist

        kept = [rank for rank in range(len(self._host_of)) if rank not in lost]
        name = hashlib.sha256(f"{self.token} {kept}".encode()).hexdigest()[:16]  # keys are limited
        store = dist.PrefixStore(name, self._open_store())
        group = in_background(partial(connect, kept, store))
        while not _is_done_after_a_pause(group):
            report = self._own_report()
            if gone := (report.ended | report.dark).intersection(kept):
                self._heartbeats.close()  # which tells the ranks that watch this one
                if not any(_is_done_after_a_pause(group) for _ in range(self._patience)):
                    raise Broken(
                        f"rank {min(gone)} was lost, or gave up, while the group was being shrunk; "
                        "a job cannot survive a loss at that time"
                    )
        return group.result()

    def close(self) -> None:
        self._store = None
        self._heartbeats.close()

    def _open_store(self) -> Any:
        if self._store is None:
            raise InputError(
                "the group has been closed; ask for its lost ranks before you close it"
            )
        return self._store

    @property
    def _patience(self) -> int:
        """The link timeout (`ARB_LINK_TIMEOUT`), as a number of pauses of 50 ms.

        Waits count pauses rather than read a clock, because a clock would also count any time for
        which this process itself is stopped.
        """
        return round(self._heartbeats.seconds / _LONGEST_PAUSE)

    def _await(self, verdict: futures.Future[LossVerdict]) -> LossVerdict:
        self._unanswered_pauses = 0
        while not _is_done_after_a_pause(verdict) and self._unanswered_pauses < self._patience:
            self._unanswered_pauses += 1
        cause = f"it has not answered for {self._heartbeats.seconds} s"
        if verdict.done():
            try:
                return verdict.result()
            except RuntimeError as error:
                cause = one_line(error)
        raise Broken(
            f"the survivors cannot agree, as the group's store is lost ({cause}); a job cannot "
            "survive the process or the host that holds its store"
        )

    def _take_part(self, store: Any, timeout: float, given_up: threading.Event) -> LossVerdict:
        """Post this rank's report to the shared log, and return the first verdict in that log.

        This rank appends a verdict itself once every rank has reported or is lost, or after
        `timeout` seconds.
        """
        key, everyone = f"{self.token}/losses", set(range(len(self._host_of)))
        began, dark_since, posted = time.monotonic(), None, None
        while not given_up.is_set():
            if (own := self._own_report()) != posted:
                store.append(key, codec.encode(posted := own) + b"\n")
            log = [codec.decode(line) for line in store.get(key).splitlines()]
            now, self._unanswered_pauses = time.monotonic(), 0
            if first := next((each for each in log if isinstance(each, LossVerdict)), None):
                return first
            reports = {report.rank: report for report in log}
            if dark_since is None and any(report.dark for report in reports.values()):
                dark_since = now
            lost = lost_by_evidence(reports, self._host_of)
            silent = everyone - lost - reports.keys()
            has_settled = dark_since is None or now - dark_since > _SETTLING
            if has_settled and (not silent or now - began > timeout):
                store.append(key, codec.encode(LossVerdict(tuple(sorted(lost | silent)))) + b"\n")
            else:
                time.sleep(min(0.001 + (now - began) / 10, _LONGEST_PAUSE))
        raise Broken("nobody waits for the verdict any more")

    def _own_report(self) -> LossReport:
        heartbeats = self._heartbeats
        heartbeats.look()
        ended = {rank for rank, pid in self._pids.items() if machine.has_ended(pid)}
        return LossReport(self._rank, heartbeats.ended | ended, heartbeats.dark)


def _is_done_after_a_pause(future: futures.Future[Any]) -> bool:
    return bool(futures.wait([future], _LONGEST_PAUSE).done)
