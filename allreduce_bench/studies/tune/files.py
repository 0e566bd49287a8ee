"""The files of `arb tune`: tuning.env, those that it names, and the rules that await their check.

tuning.env sets only rules that have held in their check, and that reach no other rank count or
size. Where a library's variables reach further, each rank count gets a file of its own instead.
"""

import itertools
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from allreduce_bench.bench.results.folder import ENV
from allreduce_bench.bench.results.writing import write_file
from allreduce_bench.bench.vendors.library import Advice, Forced, Library, Rule, comments
from allreduce_bench.collectives import ALLREDUCE, Kind
from allreduce_bench.studies.tune.findings import Findings
from allreduce_bench.units import format_size

_EVERY_HOST = (
    "Every host must find the files at that path. "
    "Otherwise ranks choose different algorithms, and hang."
)
_FOR_A_JOB = "tuning-{}-ranks.env"
_UNCHECKED, _CHECK_ENV = "unchecked", "check.env"


@dataclass(frozen=True)
class Files:
    texts: Mapping[str, str]  # by name
    report: Sequence[str]  # what they put into force, and what they leave out
    in_force: bool  # whether tuning.env sets anything


class TuningFolder:
    """The folder that gets tuning.env and the rules files. What it held before is never lost."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.earlier: Path | None = None  # where the files that were replaced are kept

    def write(self, every: Sequence[Findings]) -> Files:
        """Write the files for the findings of each collective."""
        files = _compose(every, self.path.resolve())
        new = {name: text.encode() for name, text in files.texts.items()}
        paths = [self.path / name for name in (ENV, *_library(every).files)]
        paths += self.path.glob(_FOR_A_JOB.format("*"))
        old = {path.name: path.read_bytes() for path in paths if path.is_file()}
        if old and old != new:
            self._keep(old)
        for name, content in new.items():
            write_file(self.path / name, content)
        for name in old.keys() - new.keys():  # the files of rules that were taken back
            (self.path / name).unlink()
        return files

    def _keep(self, files: dict[str, bytes]) -> None:
        """Save the files that are about to be replaced in a new folder, earlier-N."""
        folders = (self.path / f"earlier-{number}" for number in itertools.count(1))
        self.earlier = next(folder for folder in folders if not folder.exists())
        for name, content in files.items():
            write_file(self.earlier / name, content)

    def check_env(self, ranks: int) -> Path:
        """Return the file that applies the proposed rules of a rank count, for their check."""
        return self.path.resolve() / _UNCHECKED / f"{ranks}-ranks" / _CHECK_ENV

    def write_for_check(self, every: Sequence[Findings], ranks: int) -> Mapping[str, str]:
        """Write the proposed rules of a rank count, and return the variables that apply them."""
        advice = _merged((each.proposed for each in every if ranks in each.checks), ranks)
        env = self.check_env(ranks)
        written = _library(every).write(advice, env.parent)
        for name, text in written.files.items():
            write_file(env.parent / name, text)
        head = f"These rules for {ranks} ranks are unchecked. Only their check should use them."
        write_file(env, _env_file([head], written.variables))
        return written.variables

    def remove_check_files(self, library: Library, ranks: int) -> None:
        folder = self.check_env(ranks).parent
        for name in (_CHECK_ENV, *library.files):
            (folder / name).unlink(missing_ok=True)
        with suppress(OSError):  # they may hold other files
            folder.rmdir()
            folder.parent.rmdir()


def _library(every: Sequence[Findings]) -> Library:
    return every[0].chooser.evidence.library


def _merged(each: Iterable[Advice], ranks: int | None = None) -> Advice:
    """Join the advice for several collectives. With `ranks`, keep only that rank count's rules."""
    rules: list[Rule] = []
    about: list[str] = []
    throughout: dict[Kind, Forced] = {}
    for advice in each:
        about += advice.about
        if own := [rule for rule in advice.rules if ranks in (None, rule.ranks)]:
            rules += own
            throughout |= advice.throughout
    return Advice(tuple(rules), tuple(dict.fromkeys(about)), throughout)


def _env_file(paragraphs: Iterable[str], variables: Mapping[str, str]) -> str:
    exports = (f"export {name}={shlex.quote(value)}\n" for name, value in variables.items())
    return comments(paragraphs) + "".join(exports)


def _compose(every: Sequence[Findings], folder: Path) -> Files:
    """Return the text of each file, and the report on what the files put into force."""
    library, advice = _library(every), _merged(each.advice for each in every)
    texts: dict[str, str] = {}
    variables: Mapping[str, str] = {}
    report = [describe(rule) for rule in advice.rules if library.by_size]
    if advice.rules and library.scoped:
        written = library.write(advice, folder)
        texts, variables = dict(written.files), written.variables
        report += written.remarks
        if any(rule.hosts > 1 for rule in advice.rules):
            report.append(_EVERY_HOST)
    elif advice.rules:
        for ranks in sorted({rule.ranks for rule in advice.rules}):
            written = library.write(_merged((each.advice for each in every), ranks), folder)
            name = _FOR_A_JOB.format(ranks)
            use = (
                f"So {ENV} sets nothing. For a job whose calls are all on {ranks} ranks, and of "
                f"the measured sizes, use {name}."
            )
            texts[name] = _env_file([*advice.about, *written.remarks, use], written.variables)
            report += [*written.remarks, use]
    suggested = library.suggest(_merged(each.proposed for each in every))
    report += [*suggested.remarks, *_status(every)]
    texts |= {**suggested.files, ENV: _env_file([*advice.about, *report], variables)}
    return Files(texts, report, bool(variables))


def describe(rule: Rule) -> str:
    last = f"below {format_size(rule.last + 1)}" if rule.last % 2 else format_size(rule.last)
    sizes = f"at {last}" if rule.first == rule.last else f"from {format_size(rule.first)} to {last}"
    return f"On {rule.ranks} ranks{_of(rule.collective)}, {sizes}: {rule.forced}."


def _of(collective: Kind) -> str:
    return "" if collective == ALLREDUCE else f", in {collective.title}"


def _status(every: Sequence[Findings]) -> Iterator[str]:
    """Yield a sentence on how each check stands, or on why there is no rule."""
    for findings in every:
        library = findings.chooser.evidence.library
        of, throughout = _of(library.collective), findings.advice.throughout.get(library.collective)
        for ranks, check in findings.checks.items():
            what = f"The choice of {throughout}" if throughout else "The rules"
            where = f"for {ranks} ranks{of}," if of else f"for {ranks} ranks"
            if not check.is_done:
                yield f"{what} {where} must first pass a check, and will only then be written."
            elif ranks in findings.advice.by_ranks():
                yield f"{what} {where} held in fresh launches, against the default."
        if not findings.advice.rules and all(check.is_done for check in findings.checks.values()):
            nothing = "nothing for it" if len(every) > 1 else "nothing"
            yield f"{_why_none(findings)}{of}, so {ENV} sets {nothing}."


def _why_none(findings: Findings) -> str:
    if findings.checks:
        return "No rule held in fresh launches"
    if findings.proposed.rules:
        return "No algorithm that is safe for every call wins at all sizes"
    if findings.held_back:
        return "No algorithm that may be written beats the default"
    return "The default is already best"
