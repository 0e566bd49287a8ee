"""tuning.env, and the files that it names."""

import shlex
from collections.abc import Iterator
from pathlib import Path

from allreduce_bench.commands.tune.findings import Findings
from allreduce_bench.render import cells
from allreduce_bench.results.csv_file import output
from allreduce_bench.vendors.library import Rule, Written, comments

ENV = "tuning.env"
DEFAULT_IS_BEST = "The default is already best, so tuning.env sets nothing."


def write_files(findings: Findings, folder: Path) -> Written:
    library, advice, folder = findings.chooser.evidence.library, findings.advice, folder.resolve()
    written = library.write(advice, folder) if advice.rules else Written()
    lines = [*advice.about, *map(describe, advice.rules), *written.remarks, *status(findings)]
    exports = (f"export {name}={shlex.quote(value)}\n" for name, value in written.variables.items())
    for name, text in {**written.files, ENV: comments(lines) + "".join(exports)}.items():
        with output(folder / name) as stream:
            stream.write(text)
    for name in set(library.files) - written.files.keys():  # of rules that were taken back
        (folder / name).unlink(missing_ok=True)
    return written


def describe(rule: Rule) -> str:
    last = f"below {cells.size(rule.last + 1)}" if rule.last % 2 else cells.size(rule.last)
    sizes = f"at {last}" if rule.first == rule.last else f"from {cells.size(rule.first)} to {last}"
    return f"On {rule.ranks} ranks, {sizes}: {rule.forced}."


def status(findings: Findings) -> Iterator[str]:
    if not findings.advice.rules:
        yield "No rule is left, so tuning.env sets nothing." if findings.proposed.rules else (
            "No algorithm that may be written beats the default, so tuning.env sets nothing."
            if findings.held_back
            else DEFAULT_IS_BEST
        )
    for ranks in findings.advice.by_ranks():
        check = findings.checks.get(ranks)
        if check and check.is_done and (findings.advice.throughout or not findings.proposed.throughout):
            what = "NCCL_ALGO" if findings.advice.throughout else "The rules"
            yield f"{what} for {ranks} ranks held in fresh launches, against the default."
        else:
            yield f"The rules for {ranks} ranks have never been run."
