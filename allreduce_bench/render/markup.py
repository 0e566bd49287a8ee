"""Writes sheets as Markdown and as LaTeX. Users' text is escaped in both."""

import math
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from itertools import zip_longest

from allreduce_bench.render.sheet import Cell, Sheet, folded, is_strong, printable

_MARKDOWN = re.compile(r"[\\`*_|<>\[\]&~$#]|^[-+]|(?<=^\d)[.)](?= )")
# The widths of a column and of the page in a two-column article, and the lines on a page.
# Widths are counted in digits of the \small font. The gap between two cells counts as two.
_COLUMN, _PAGE, _LINES = 48, 98, 44
_SMALL = "  \\centering\\small\\setlength{\\tabcolsep}{4pt}\\emergencystretch=6em\n"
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
        "`": "{}`",
        '"': r'\texttt{"}',
        "≤": r"$\leq$",
        "≥": r"$\geq$",
        "→": r"$\to$",
    }
    | {
        c: "$\\{}$".format(unicodedata.name(c).split()[-1].lower().replace("lamda", "lambda"))
        for c in "αβγδεζηθικλμνξπρστυφχψω"
    }
)
# What pdfLaTeX cannot set without further packages.
_FOREIGN = re.compile(r"[^ -~À-ÏÑ-ÖØ-Ýß-ïñ-öø-ýÿĆćČčĞğİıŁłŃńŘřŚśŞşŠšŹźŻżŽž°©®™—‘’“”]+")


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
    """Yield the sheets as LaTeX tables.

    A table that is wider than a column spans both columns, and one that is too large for the page
    is split.
    """
    yield "% Needs \\usepackage{booktabs}.\n"
    for one in sheets:
        longest = _narrowed(one)
        heads = [*map(_stacked, one.columns, longest)]
        widths = [max(own, *map(len, head)) + 2 for own, head in zip(longest, heads)]
        parts = [
            (columns, lines)
            for columns in _side_by_side(widths, one.keys)
            for lines in _pages(one, columns, longest, heads)
        ]
        for number, (columns, lines) in enumerate(parts, 1):
            narrow = sum(widths[n] for n in columns) <= _COLUMN
            kind = "table" if narrow else "table*"
            caption = ". ".join(one.title)
            if len(parts) > 1:
                caption += f" ({number} of {len(parts)})"
            depth = max((len(heads[n]) for n in columns), default=0)
            yield f"\\begin{{{kind}}}\n{_SMALL}  \\caption{{{_prose(caption)}}}\\smallskip\n"
            if lines:
                alignment = "".join("r" if one.numeric[n] else "l" for n in columns)
                yield f"  \\begin{{tabular}}{{{alignment}}}\n    \\toprule\n"
                for level in range(-depth, 0):
                    yield _line(heads[n][level] if -level <= len(heads[n]) else "" for n in columns)
                yield "    \\midrule\n"
                yield from map(_line, lines)
                yield "    \\bottomrule\n  \\end{tabular}\n"
            width = _COLUMN if narrow else _PAGE
            room: float = _LINES - depth - len(lines) - len(caption) // width
            notes = one.notes if number == len(parts) else ()  # they follow the last part
            for note in notes:
                needed = math.ceil(len(note) / width / 1.2) + 0.2
                if (room := room - needed) < 0:  # continue the notes in a new LaTeX float
                    yield f"\\end{{{kind}}}\n\\begin{{{kind}}}\n{_SMALL}"
                    room = _LINES - needed
                yield f"  \\par\\smallskip{{\\footnotesize {_prose(note)}\\par}}\n"
            yield f"\\end{{{kind}}}\n"


def _narrowed(one: Sheet) -> list[int]:
    """Return each column's width in characters, with text columns narrowed to fit the page."""
    longest = [max(map(len, column)) for column in zip([""] * len(one.columns), *one.lines)]
    words = [n for n, numeric in enumerate(one.numeric) if not numeric]
    while words and sum(max(own, 7) + 2 for own in longest) > _PAGE:
        if longest[widest := max(words, key=longest.__getitem__)] <= 12:
            break
        longest[widest] -= 1
    return longest


def _pages(
    one: Sheet, columns: Sequence[int], longest: Sequence[int], heads: Sequence[Sequence[str]]
) -> list[list[Sequence[str]]]:
    """Split the table's lines into pages.

    On a page's first line, cells that were left blank as repeats are filled in again.
    """
    most = max(_LINES - 4 - max((len(heads[n]) for n in columns), default=0), 1)
    pages: list[list[Sequence[str]]] = [[]]
    for line in one.lines:
        if len(pages[-1]) >= most:
            pages.append([])
            line = [cell.ditto or cell if isinstance(cell, Cell) else cell for cell in line]
        parts = (
            [line[n]]
            if one.numeric[n] or len(line[n]) <= longest[n]
            else folded(line[n], longest[n])
            for n in columns
        )
        pages[-1] += zip_longest(*parts, fillvalue="")
    return pages


def _text(plain: str) -> str:
    """Escape text for LaTeX. If the text is a `Cell` with `strong` set, also make it bold."""

    def foreign(match: re.Match[str]) -> str:
        """Return LaTeX for characters that pdfLaTeX cannot typeset, such as Chinese ones.

        XeLaTeX and LuaLaTeX will show the characters, and pdfLaTeX their code points.
        """
        numbers = " ".join(f"U+{ord(c):04X}" for c in match[0])
        return f"{{\\ifdefined\\Umathchar{{}}{match[0]}\\else({numbers})\\fi}}"

    text = re.sub(r"-\{\}(?!-)", "-", _FOREIGN.sub(foreign, printable(plain).translate(_LATEX)))
    return f"\\textbf{{{text}}}" if is_strong(plain) else text


def _prose(plain: str) -> str:
    """Escape a caption or a note for LaTeX.

    Line breaks are allowed inside a long word, such as a spec or a path: after its punctuation, or
    else after every 20 characters.
    """
    return " ".join(
        r"\allowbreak{}".join(map(_text, re.findall(r".{1,20}?(?:[,:/_]|$)|.{20}", word)))
        if len(word) >= 20
        else _text(word)
        for word in printable(plain).split(" ")
    )


def _line(values: Iterable[str]) -> str:
    return f"    {' & '.join(map(_text, values))} \\\\\n"


def _stacked(name: str, width: int) -> list[str]:
    """Break a column's name, at spaces and punctuation, into lines about as wide as its cells."""
    lines = [""]
    for word in re.split(r"(?<=[ ,:_])", name):
        if len((lines[-1] + word).strip()) > max(width, 7) or word.startswith("("):
            lines.append("")
        lines[-1] += word
    return [part for line in lines for part in folded(line, max(width, 24))] or [""]


def _side_by_side(widths: Sequence[int], keys: int) -> list[list[int]]:
    """Split the column indexes into groups that fit the width of the page.

    Each group repeats the first `keys` columns. If `keys` is 0, all columns stay in one group.
    """
    parts = [[*range(keys)]]
    for column in range(keys, len(widths)):
        if keys and len(parts[-1]) > keys and sum(widths[n] for n in [*parts[-1], column]) > _PAGE:
            parts.append([*range(keys)])
        parts[-1].append(column)
    return parts
