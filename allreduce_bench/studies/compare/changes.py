"""This module implements `arb compare`: it matches old and new cases, and judges each change."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from allreduce_bench.bench.results import select
from allreduce_bench.bench.results.importers.log import Hints
from allreduce_bench.bench.results.outputs import require_safe_outputs
from allreduce_bench.bench.results.row import CASE, Row
from allreduce_bench.bench.results.significance import ASSUMED_NOISE, Difference, Side, differences
from allreduce_bench.bench.results.sources import find_sources
from allreduce_bench.bench.results.tuning import differing, variables_of
from allreduce_bench.bench.results.wording import listed
from allreduce_bench.errors import InputError
from allreduce_bench.results_format import CORRECT
from allreduce_bench.studies.compare.sides import Outcome, baseline_of, case_of, read_side
from allreduce_bench.tables import Tell

Both = Mapping[tuple, tuple[Outcome, Outcome]]  # by case: the old and the new


@dataclass(frozen=True)
class Change:
    """This holds one case's old and new result, and the verdict on how the case changed."""

    old: Outcome | None
    new: Outcome | None
    difference: Difference | None
    verdict: str  # regression, slower, unclear, same, faster, fixed, new, gone or untimed
    relative: bool  # whether `difference` compares the case's ratio to vendor, and not its time

    @property
    def row(self) -> Row:
        outcome = self.new or self.old
        assert outcome
        return outcome.row


@dataclass(frozen=True)
class Comparison:
    changes: list[Change]
    metric: str
    threshold: float
    warnings: list[str]

    @property
    def regressed(self) -> bool:
        return any(change.verdict == "regression" for change in self.changes)


def compare(
    paths: tuple[Path, Path],
    metric: str,
    threshold: float,
    where: Sequence[str],
    hints: Hints,
    tell: Tell,
    markdown: str | None = None,
) -> Comparison:
    """Compare the old and the new results in `paths`, and return a verdict for each case.

    `threshold` is the slowdown beyond which a change is a regression, such as 0.1 for 10%.
    `markdown` is the file that the caller will write. It is checked before any work.
    """
    inputs = [source.path for path in paths for source in find_sources([path])]
    require_safe_outputs({"--markdown": markdown}, inputs)
    conditions = [select.condition(text) for text in where]
    old, new = (read_side(path, conditions, hints, tell) for path in paths)
    both = {case: (old[case], new[case]) for case in old if case in new}
    if not both:
        raise InputError(
            f"{paths[0]} and {paths[1]} have no case in common: {_why_no_common_case(old, new)}"
        )
    pairs = _pairs(both, metric)
    found = _differences(pairs)
    relative = _relative_to_vendor(both, found) if metric == "time" else {}
    changes = []
    for case in old | new:
        before_after = old.get(case), new.get(case), relative.get(case) or found.get(case)
        changes.append(Change(*before_after, _verdict(*before_after, threshold), case in relative))
    warnings = list(
        dict.fromkeys(_setting_differences([old[c].row for c in both], [new[c].row for c in both]))
    )
    if any(a.launches == b.launches == 1 and not a.exact for a, b in pairs.values()):
        warnings.append(
            "with one launch on each side, the noise between launches is unknown; it is "
            f"estimated from other cases, or assumed to be {ASSUMED_NOISE:.0%}; "
            "measure it with --runs 4"
        )
    comparison = Comparison(changes, metric, threshold, warnings)
    if metric == "speedup" and not pairs and not comparison.regressed:
        raise InputError("no common case has a speedup over the same baseline; use --metric time")
    return comparison


def _pairs(both: Both, metric: str) -> dict[tuple, tuple[Side, Side]]:
    """Return the statistics of the old and the new launches, for each case that can be compared.

    A case is left out if it lacks a value of `metric` in the old or the new results, or lost a
    different number of ranks. For the metric `speedup`, the two baselines must also be the same.
    """
    return {
        case: (before, after)
        for case, (old, new) in both.items()
        if (before := old.cost(metric)) and (after := new.cost(metric))
        if old.row.lost == new.row.lost
        if metric == "time" or baseline_of(old.row) == baseline_of(new.row)
    }


def _differences(pairs: Mapping[tuple, tuple[Side, Side]]) -> dict[tuple, Difference]:
    return dict(zip(pairs, differences(list(pairs.values()))))


def _relative_to_vendor(both: Both, times: Mapping[tuple, Difference]) -> dict[tuple, Difference]:
    """Return the change in each case's time relative to `vendor`, for cases where that helps.

    The machine's speed varies between launches, and affects `vendor` (the library's own collective)
    too. Dividing by the time of `vendor` cancels that noise. A case is included only if this more
    than halves its standard error, if its machine, library and tuning are unchanged, and if the
    time of `vendor` has not clearly changed.
    """
    relative = {}
    for case, ratio in _differences(_pairs(both, "speedup")).items():
        old, new = (outcome.row for outcome in both[case])
        vendor = times.get(case_of(replace(new, algo="vendor")))
        if baseline_of(new) != "vendor" or not vendor or vendor.beyond_noise:
            continue
        if ratio.error < times[case].error / 2 and not any(_setting_differences([old], [new])):
            relative[case] = ratio
    return relative


def _verdict(
    old: Outcome | None, new: Outcome | None, difference: Difference | None, threshold: float
) -> str:
    if not old:
        return "new"
    if old.row.status not in CORRECT:
        if not new:
            return "gone"
        return "fixed" if new.row.status in CORRECT else "untimed"
    if not new or new.row.severity > old.row.severity or new.row.lost > old.row.lost:
        return "regression"
    if not difference:
        return "fixed" if new.row.lost < old.row.lost else "untimed"
    past_threshold = difference.change > math.log1p(threshold) + 1e-9
    if not difference.beyond_noise:
        return "unclear" if past_threshold else "same"
    if past_threshold:
        return "regression"
    return "slower" if difference.change > 0 else "faster"


def _why_no_common_case(old: Mapping[tuple, Outcome], new: Mapping[tuple, Outcome]) -> str:
    if not old or not new:
        return f"the {'new' if old else 'old'} one has no rows to compare"
    for index, column in enumerate(CASE):
        before, after = ([str(case[index]) for case in cases] for cases in (old, new))
        if not set(before) & set(after):
            was, now = (listed(values) or "empty" for values in (before, after))
            return f"{column} was {was} and is {now}; run both with the same flags"
    return "run both with the same flags"


def _setting_differences(old: Sequence[Row], new: Sequence[Row]) -> Iterator[str]:
    """Yield a warning for each difference in machine, library or tuning between paired rows."""
    for column, plural in (("machine", "machines"), ("library", "libraries")):
        pairs = ((getattr(a, column), getattr(b, column)) for a, b in zip(old, new))
        for before, after in dict.fromkeys(pairs):
            if before != after:
                yield f"the {plural} differ: {before or 'unknown'}, then {after or 'unknown'}"
    for tunings in dict.fromkeys((a.tuning, b.tuning) for a, b in zip(old, new)):
        for name in differing(tunings):
            before, after = (variables_of(cell).get(name, "not recorded") for cell in tunings)
            yield f"the tuning differs in {name}: {before}, then {after}"
