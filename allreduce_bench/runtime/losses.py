"""How the survivors of a failed group agree on which ranks are lost.

Each survivor appends a report to one log in the group's store: that it is there, whose process it
has seen end, and which hosts it no longer hears. A rank is lost only on such evidence, or once the
group's timeout has passed without its report. So a rank that is still computing is waited for.
Whoever first finds every rank accounted for appends a verdict, and the first verdict counts.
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
# Hosts notice a dark link up to two seconds apart. Only all their reports show whose link it is.
_SETTLING = 2.5  # seconds
_LONGEST_PAUSE = 0.05  # seconds between two looks at the log


@dataclass(frozen=True)
class Report:
    """What one surviving rank knows."""

    rank: int
    ended: frozenset[int] = frozenset()
    dark: frozenset[int] = frozenset()


@dataclass(frozen=True)
class Verdict:
    lost: tuple[int, ...]


def lost_by_evidence(reports: Mapping[int, Report], host_of: Sequence[int]) -> set[int]:
    """Return the ranks that have ended, and those on the hosts that dark links rule out.

    One end of each dark link must go, with all its ranks. The host with the most dark links goes
    first. Among equals, that is one from which no rank has reported; then any but the first, which
    usually holds the store; and then the one with the fewest ranks.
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
    """One rank's means to find out who is lost. It outlives the group's failure."""

    def __init__(
        self,
        store: Any,
        token: str,
        rank: int,
        host_of: Sequence[int],
        pids: Mapping[int, int],
        heartbeats: Heartbeats,
    ) -> None:
        """`token` is unique to the group, and `pids` are those of the ranks on this host."""
        self._store, self.token, self._rank = store, token, rank
        self._host_of, self._pids, self._heartbeats = host_of, pids, heartbeats
        self._verdict: Verdict | None = None
        self._unanswered_pauses = 0  # since the store last answered

    def agree(self, timeout: float) -> list[int]:
        """Return the lost ranks, the same on every survivor. Raises Broken without the store.

        A request to a lost host blocks for minutes, so a thread of its own talks to the store.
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
        """Return the new group that `connect` makes, or raise Broken if another rank is lost.

        `connect` gets the ranks that are not `lost`, and a part of the store in which only they
        meet. A rank that has its new group closes the old one, and so looks like one that has
        ended. That is why `connect` still has the link's timeout in which to finish.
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
        """How many pauses the link's timeout lasts.

        A clock would also count the time for which this process itself is stopped.
        """
        return round(self._heartbeats.seconds / _LONGEST_PAUSE)

    def _await(self, verdict: futures.Future[Verdict]) -> Verdict:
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

    def _take_part(self, store: Any, timeout: float, given_up: threading.Event) -> Verdict:
        """Report, and read the others' reports, until the log holds a verdict."""
        key, everyone = f"{self.token}/losses", set(range(len(self._host_of)))
        began, dark_since, posted = time.monotonic(), None, None
        while not given_up.is_set():
            if (own := self._own_report()) != posted:
                store.append(key, codec.encode(posted := own) + b"\n")
            log = [codec.decode(line) for line in store.get(key).splitlines()]
            now, self._unanswered_pauses = time.monotonic(), 0
            if first := next((each for each in log if isinstance(each, Verdict)), None):
                return first
            reports = {report.rank: report for report in log}
            if dark_since is None and any(report.dark for report in reports.values()):
                dark_since = now
            lost = lost_by_evidence(reports, self._host_of)
            silent = everyone - lost - reports.keys()
            has_settled = dark_since is None or now - dark_since > _SETTLING
            if has_settled and (not silent or now - began > timeout):
                store.append(key, codec.encode(Verdict(tuple(sorted(lost | silent)))) + b"\n")
            else:
                time.sleep(min(0.001 + (now - began) / 10, _LONGEST_PAUSE))
        raise Broken("nobody waits for the verdict any more")

    def _own_report(self) -> Report:
        heartbeats = self._heartbeats
        heartbeats.look()
        ended = {rank for rank, pid in self._pids.items() if machine.has_ended(pid)}
        return Report(self._rank, heartbeats.ended | ended, heartbeats.dark)


def _is_done_after_a_pause(future: futures.Future[Any]) -> bool:
    return bool(futures.wait([future], _LONGEST_PAUSE).done)
