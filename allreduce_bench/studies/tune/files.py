"""This module writes the output of `arb tune`: tuning.env, and the library's rules files.

tuning.env is a shell script that exports the variables that turn the tuning rules on. It includes
only rules that proved faster in fresh launches (the check). Rules that still await that check go in
the subfolder `unchecked`.

With Intel MPI and NCCL, the variables would also affect rank counts or sizes that were not
measured. For these libraries tuning.env sets nothing, and each rank count gets its own file, such
as tuning-8-ranks.env.
"""

import itertools
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from allreduce_bench.bench.results.folder import ENV
from allreduce_bench.bench.vendors.library import Advice, Forced, Library, Rule, comments
from allreduce_bench.collectives import ALLREDUCE, Kind
from allreduce_bench.studies.tune.findings import Findings
from allreduce_bench.units import format_size
from allreduce_bench.writing import write_file

_EVERY_HOST = (
    "Every host must find the files at that path. "
    "Otherwise ranks choose different algorithms, and hang."
)
_FOR_A_JOB = "tuning-{}-ranks.env"
_UNCHECKED, _CHECK_ENV = "unchecked", "check.env"


@dataclass(frozen=True)
class Files:
    """This holds the text of the files that `arb tune` writes, and a report for the user."""

    texts: Mapping[str, str]  # by name
    report: Sequence[str]  # what they put into force, and what they leave out
    in_force: bool  # whether tuning.env sets anything


class TuningFolder:
    """This is the folder in which `arb tune` writes tuning.env and the library's rules files.

    Files from an earlier `arb tune` are copied to a subfolder before they are replaced.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.earlier: Path | None = None  # where the files that were replaced are kept

    def write(self, every: Sequence[Findings]) -> Files:
        """Write tuning.env and the rules files, and return their texts with a report.

        `every` holds the findings of each collective. Older files that are no longer needed are
        removed, after a copy has been saved.
        """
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
        """Return the path of the shell script that turns on the untested tuning rules for `ranks`.

        Only the launches that test these rules should use the script.
        """
        return self.path.resolve() / _UNCHECKED / f"{ranks}-ranks" / _CHECK_ENV

    def write_for_check(self, every: Sequence[Findings], ranks: int) -> Mapping[str, str]:
        """Write the untested tuning rules for `ranks` ranks to the subfolder `unchecked`.

        Return the environment variables that turn these rules on, for the launches that test them.
        """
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
    """Merge the tuning rules of several collectives into one `Advice`.

    If `ranks` is given, keep only the rules for that rank count.
    """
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
    """Return the text of tuning.env and of the rules files, with a report for the user.

    The report says which tuning rules the files turn on. Nothing is written to disk.
    """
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
    """Yield sentences for the report that say whether the tuning rules have passed their test.

    For a collective that ends up with no rule, yield a sentence that gives the reason.
    """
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
