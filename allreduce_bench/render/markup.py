"""Sheets as Markdown and as LaTeX. Whatever users wrote stays text in both."""

import re
import textwrap
from collections.abc import Iterable, Iterator, Sequence

from allreduce_bench.render.sheet import Sheet, is_strong, printable

_MARKDOWN = re.compile(r"[\\`*_|<>\[\]&~$#]|^[-+]|(?<=^\d)[.)](?= )")
# What fits a column and the page of a two-column article, in digits of \small; a gap takes two.
_COLUMN, _PAGE, _LINES = 48, 98, 40
_LATEX = str.maketrans(
    {c: "\\" + c for c in "&%$#_{}"}
    | {c: f"{{{c}}}" for c in "[]*"}  # after \\ or a rule, these would start an argument
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "-": "-{}",
        "µ": r"$\mu$",
        "×": r"$\times$",
        "±": r"$\pm$",
        "·": r"$\cdot$",
        "–": "--",
        "…": r"\ldots{}",
    }
)


def markdown(sheets: Iterable[Sheet]) -> Iterator[str]:
    def text(plain: str) -> str:
        escaped = _MARKDOWN.sub(r"\\\g<0>", printable(plain))
        return f"**{escaped}**" if is_strong(plain) else escaped

    def line(values: Iterable[str]) -> str:
        return f"| {' | '.join(values)} |\n"

    for one in sheets:
        for number, title in enumerate(one.title):
            yield f"{text(title)}\n\n" if number else f"**{text(title)}**\n\n"
        if one.lines:
            yield line(map(text, one.columns))
            yield line("---:" if numeric else "---" for numeric in one.numeric)
            yield from (line(map(text, values)) for values in one.lines)
            yield "\n"
        yield from (f"{text(note)}\n\n" for note in one.notes)


def latex(sheets: Iterable[Sheet]) -> Iterator[str]:
    """A table that is wider than a column spans both, and one too large for the page is split."""
    yield "% Needs \\usepackage{booktabs}.\n"
    for one in sheets:
        heads = [
            _stacked(name, max((len(line[n]) for line in one.lines), default=0))
            for n, name in enumerate(one.columns)
        ]
        widths = [
            max(map(len, [*head, *(line[n] for line in one.lines)])) + 2
            for n, head in enumerate(heads)
        ]
        parts = [
            (columns, one.lines[first : first + _LINES])
            for columns in _side_by_side(widths, one.keys)
            for first in range(0, len(one.lines) or 1, _LINES)
        ]
        for number, (columns, lines) in enumerate(parts, 1):
            kind = "table" if sum(widths[n] for n in columns) <= _COLUMN else "table*"
            caption = ". ".join(one.title) + f" ({number} of {len(parts)})" * (len(parts) > 1)
            yield f"\\begin{{{kind}}}\n"
            yield "  \\centering\\small\\setlength{\\tabcolsep}{4pt}\\emergencystretch=6em\n"
            yield f"  \\caption{{{_prose(caption)}}}\\smallskip\n"
            if lines:
                alignment = "".join("r" if one.numeric[n] else "l" for n in columns)
                yield f"  \\begin{{tabular}}{{{alignment}}}\n    \\toprule\n"
                depth = max(len(heads[n]) for n in columns)
                for level in range(-depth, 0):
                    yield _line(heads[n][level] if -level <= len(heads[n]) else "" for n in columns)
                yield "    \\midrule\n"
                yield from (_line(line[n] for n in columns) for line in lines)
                yield "    \\bottomrule\n  \\end{tabular}\n"
            for note in one.notes if number == len(parts) else ():
                yield f"  \\par\\smallskip{{\\footnotesize {_prose(note)}\\par}}\n"
            yield f"\\end{{{kind}}}\n"


def _text(plain: str) -> str:
    text = re.sub(r"-\{\}(?!-)", "-", printable(plain).translate(_LATEX))
    return f"\\textbf{{{text}}}" if is_strong(plain) else text


def _prose(plain: str) -> str:
    """A long spec or path may break at its punctuation."""

    def breakable(word: re.Match[str]) -> str:
        return re.sub(r"[,:/](?=\w)", r"\g<0>\\allowbreak{}", word[0])

    return re.sub(r"\S{20,}", breakable, _text(plain))


def _line(values: Iterable[str]) -> str:
    return f"    {' & '.join(map(_text, values))} \\\\\n"


def _stacked(name: str, width: int) -> list[str]:
    """A column's name in lines about as wide as its cells, broken at spaces and punctuation."""
    lines = [""]
    for word in re.split(r"(?<=[ ,:_])", name):
        if len((lines[-1] + word).strip()) > max(width, 7) or word.startswith("("):
            lines.append("")
        lines[-1] += word
    return [part for line in lines for part in textwrap.wrap(line, max(width, 24))] or [""]


def _side_by_side(widths: Sequence[int], keys: int) -> list[list[int]]:
    parts = [[*range(keys)]]
    for column in range(keys, len(widths)):
        if keys and len(parts[-1]) > keys and sum(widths[n] for n in [*parts[-1], column]) > _PAGE:
            parts.append([*range(keys)])
        parts[-1].append(column)
    return parts
