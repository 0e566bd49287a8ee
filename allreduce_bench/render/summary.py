"""This module builds the summary table of `--group-by`, which has a line for each group of rows."""

import numpy as np
import pandas as pd

from allreduce_bench.bench.results import rules
from allreduce_bench.bench.results.cases import verdicts
from allreduce_bench.bench.results.columns import TEXT, numbered
from allreduce_bench.render import cells
from allreduce_bench.render.sheet import Sheet, sheet
from allreduce_bench.results_format import CORRECT
from allreduce_bench.tables import cell

MAX_LINES = 300


def summary(frame: pd.DataFrame, by: tuple[str, ...], free: tuple[str, ...] = ()) -> Sheet:
    """Return a table with a line for each combination of values in the columns `by`.

    Measured, emulated and simulated figures never share a line.
    """
    if frame["source"].nunique() > 1:
        by = tuple(dict.fromkeys(("source", *by)))
    verdict, time = verdicts(frame, free), rules.ranked_time(frame)
    struck = rules.is_trial(frame)
    healthy = np.where(struck, np.nan, 1.0)
    figures = pd.DataFrame(
        {
            "first": np.arange(len(frame)),
            "best": verdict == "best",
            "tie": verdict == "tie",
            "bad": frame["status"].isin(("wrong", "failed")) & ~struck,
            "time": time * healthy,
            "speedup": np.log(frame["speedup"].where(frame["speedup"] > 0)) * healthy,
            "busbw": frame["busbw_gbs"].where(time > 0) * healthy,
            "bound": rules.over_bound(frame) * healthy,
            "survived": frame["status"].isin(CORRECT).where(struck).astype(float),
            "masked": (frame["status"] == "masked").where(struck).astype(float),
        }
    ).groupby(numbered(frame, by))
    totals = figures.agg(
        {"first": "min", "best": "sum", "tie": "sum", "bad": "sum", "time": "median"}
        | {"speedup": "mean", "busbw": "max", "bound": "min", "survived": "mean"}
        | {"masked": "mean"}
    ).assign(cases=figures.size())
    keys = frame[list(by)].iloc[totals["first"]].reset_index(drop=True)
    order = keys.astype({c: str for c in by if c in TEXT}).sort_values(list(by)).index[:MAX_LINES]
    lines = []
    for key, total in zip(keys.loc[order].to_dict("records"), totals.loc[order].itertuples()):
        lines.append(
            {name: _shown(name, value) for name, value in key.items()}
            | {
                "cases": f"{total.cases:,}",
                "best": f"{total.best:,}" if totals["best"].any() else "",
                "tied": f"{total.tie:,}" if totals["tie"].any() else "",
                "bad": f"{total.bad:,}" if total.bad else "",
                "time": cells.duration(total.time) if "bytes" in by else "",
                "mean speedup": cells.ratio(np.exp(total.speedup)),
                "peak GB/s": cells.number(total.busbw),
                "×bound": cells.ratio(total.bound, ""),
                "survived": cells.number(100 * total.survived, "%"),
                "masked": cells.number(100 * total.masked, "%") if totals["masked"].any() else "",
            }
        )
    sources = cells.listed(frame["source"].drop_duplicates())
    title = " · ".join(filter(None, [sources, f"{len(frame):,} cases by {', '.join(by)}"]))
    legend = {
        "best": "best, tied: cases won alone, or within the winner's interval",
        "bad": "bad: wrong or failed with no fault",
        "time": "time: the median",
        "mean speedup": "mean speedup: geometric",
        "peak GB/s": "peak GB/s: busbw",
        "×bound": "×bound: the closest",
        "survived": "survived: of the trials with a fault",
        "masked": "masked: those that a redundant copy finished",
    }
    used = [text for name, text in legend.items() if any(line[name] for line in lines)]
    notes = ["; ".join(used) + "."] if used else []
    if len(totals) > MAX_LINES:
        notes.append(f"{len(totals) - MAX_LINES:,} more lines are left out; narrow with --where.")
    return sheet([title], lines, TEXT, notes)


def _shown(column: str, value: str | float) -> str:
    if isinstance(value, str):
        return value or "(none)"
    if np.isnan(value):
        return "(none)"
    if column == "oversubscribed":
        return cell(bool(value))
    return cells.size(int(value)) if column == "bytes" else cell(value)
