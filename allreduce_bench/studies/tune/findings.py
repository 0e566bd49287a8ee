"""This module derives tuning rules from the timings, and keeps the rules that pass their test."""

from dataclasses import dataclass, replace
from functools import cached_property

from allreduce_bench import __version__
from allreduce_bench.bench.results.wording import kinds, listed, span
from allreduce_bench.bench.vendors.library import Advice, Forced, Rule
from allreduce_bench.studies.tune.check import Check
from allreduce_bench.studies.tune.gain import TOLERABLE, WORTHWHILE
from allreduce_bench.studies.tune.rules import Chooser, Picks, rules_from
from allreduce_bench.units import format_count, format_size


@dataclass(frozen=True)
class Findings:
    """These are the conclusions of `arb tune` for one collective, such as its tuning rules.

    Each property is computed on first use, and then cached. Make a new object to take newer rows
    into account.
    """

    chooser: Chooser

    @cached_property
    def picks(self) -> dict[int, Picks]:
        """Return the algorithm chosen at each size, by rank count."""
        evidence = self.chooser.evidence
        return {n: self.chooser.picks(n) for n in sorted(evidence.raced) if evidence.sizes(n)}

    @cached_property
    def proposed(self) -> Advice:
        """Return the tuning rules that the timings suggest, before fresh launches test them."""
        by_size = self.chooser.evidence.library.by_size
        return self._advice(self.picks, None if by_size else self.chooser.throughout())

    @cached_property
    def checks(self) -> dict[int, Check]:
        """Return a `Check`, which tests the proposed tuning rules, for each rank count with rules.

        The result is empty if arb cannot turn the rules on. That happens with NCCL, whose variables
        cannot choose by size, unless one algorithm is good at all sizes.
        """
        evidence, rules = self.chooser.evidence, self.proposed.by_ranks()
        if not (evidence.library.by_size or self.proposed.throughout):
            return {}
        return {ranks: Check(evidence, ranks, self.picks[ranks], rules[ranks]) for ranks in rules}

    @cached_property
    def advice(self) -> Advice:
        """Return the tuning rules that fresh launches have confirmed to beat the default."""
        done = {ranks: check for ranks, check in self.checks.items() if check.is_done}
        if self.chooser.evidence.library.by_size:
            return self._advice({ranks: check.upheld() for ranks, check in done.items()}, None)
        held = {
            ranks: self.picks[ranks]
            for ranks, check in done.items()
            if any(check.upheld().values())
            and min(each.gain.ratio for each in check.outcomes().values()) >= TOLERABLE
        }
        return replace(self._advice(held, None), throughout=self.proposed.throughout)

    @cached_property
    def held_back(self) -> dict[int, dict[Forced, dict[int, float]]]:
        """Return the algorithms that were fastest, but for which no tuning rule may be written.

        An example is an algorithm that is wrong for non-commutative operators. The result maps a
        rank count, an algorithm and a size to the speedup over the default. An algorithm appears
        only where it beat the algorithm that was chosen instead by at least 5%.
        """
        found: dict[int, dict[Forced, dict[int, float]]] = {}
        for ranks, picks in self.picks.items():
            for size, pick in picks.items():
                gains = dict(self.chooser.evidence.standings(ranks, size))
                best = next((forced for forced, gain in gains.items() if gain.wins), None)
                least = WORTHWHILE * (gains[pick].ratio if pick else 1)
                if best and gains[best].ratio >= least and not self.chooser.may_write(best, ranks):
                    found.setdefault(ranks, {}).setdefault(best, {})[size] = gains[best].ratio
        return found

    def _advice(self, picks: dict[int, Picks], throughout: Forced | None) -> Advice:
        raced, kind = self.chooser.evidence.raced, self.chooser.evidence.library.collective
        rules = tuple(
            r for n in picks for r in rules_from(picks[n], n, raced[n][0].hosts or 1, kind)
        )
        about = (*self._about(), *self.warnings(rules))
        return Advice(rules, about, {kind: throughout} if throughout else {})

    def _about(self) -> list[str]:
        """Return the comments for the top of each written file, on how the rules were measured."""
        evidence = self.chooser.evidence
        lines = [f"Written by arb tune {__version__}, for {evidence.library.name}."]
        for ranks, picks in self.picks.items():
            rows, sizes = evidence.raced[ranks], [format_size(size) for size in picks]
            first = rows[0]
            calls = listed([*kinds(rows), *(f"{r.dtype} {r.op}".strip() for r in rows)])
            how = (
                f"{first.source} at {first.rate_mbit:g} Mbit/s" if first.rate_mbit else first.source
            )
            tuning = f"; with {first.tuning}" if first.tuning else ""
            lines.append(
                f"{format_count(ranks, 'rank')} on {format_count(first.hosts or 1, 'host')} of "
                f"{first.machine or 'an unknown machine'}; {first.topo}, {how}; {calls}; sizes "
                f"{span(sizes)}{tuning}."
            )
            lines += self.caveats(ranks)
        return lines

    def caveats(self, ranks: int) -> list[str]:
        rows = self.chooser.evidence.raced[ranks]
        lines = []
        if any(row.source == "emulated" for row in rows):
            lines.append(f"The {ranks} ranks were on an emulated network; a real one may differ.")
        if any(row.oversubscribed for row in rows):
            lines.append(
                f"The {ranks} ranks were oversubscribed; with a core each they may differ."
            )
        return lines

    def warnings(self, rules: tuple[Rule, ...]) -> list[str]:
        unsafe = [r.forced.name for r in rules if self.chooser.objection(r.forced, r.ranks)]
        return [
            f"WARNING: under these rules, {name} gives wrong results for non-commutative "
            "operators, and no error. They were written under --assume-commutative."
            for name in dict.fromkeys(unsafe)
        ]
