"""Rows of text, with the header first, as Markdown, LaTeX and CSV. Text from users stays text in each."""

import csv
import io
import math
import re
from collections.abc import Sequence

from internal.results_file import escape_formula

MARKDOWN_SPECIALS = re.compile(r"[\\`*<>|&$~]|(?<=\])\(|(?<![^\W_])_|_(?![^\W_])")
LATEX_ESCAPES = {character: "\\" + character for character in "&%$#_{}"}
LATEX_ESCAPES |= {character: f"${character}$" for character in "<>|"}
LATEX_ESCAPES |= {"±": r"$\pm$", "→": r"$\to$", "-": "-{}", "[": "{[}", "*": "{*}"}
LATEX_ESCAPES |= {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
GREEK_LETTERS = "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi mathrm{o} pi rho varsigma"
GREEK_LETTERS += " sigma tau upsilon phi chi psi omega"
LATEX_ESCAPES |= {chr(ord("α") + index): f"$\\{name}$" for index, name in enumerate(GREEK_LETTERS.split())}


def escape_markdown(text: str) -> str:
    return MARKDOWN_SPECIALS.sub(r"\\\g<0>", " ".join(text.split()))


def format_markdown(rows: Sequence[Sequence[str]]) -> str:
    lines = ["| " + " | ".join(map(escape_markdown, row)) + " |" for row in rows]
    return "\n".join([lines[0], "|---" * len(rows[0]) + "|", *lines[1:]]) + "\n"


def escape_latex(text: str) -> str:
    escaped = " ".join(text.split()).translate(str.maketrans(LATEX_ESCAPES))
    return re.sub(r"(?<!\S)-\{\}(?=\d)", "$-$", escaped)  # a minus sign


def format_latex(rows: Sequence[Sequence[str]]) -> str:
    """Return a tabular environment that needs no package."""
    header, *body = (" & ".join(map(escape_latex, row)) + r" \\" for row in rows)
    return "\n".join([rf"\begin{{tabular}}{{{'l' * len(rows[0])}}}", header, r"\hline", *body, r"\end{tabular}", ""])


def format_csv_cell(value: str | float) -> str:
    if isinstance(value, str):
        return escape_formula(value)
    if isinstance(value, int):
        return str(value)
    return "" if math.isnan(value) else f"{value:.3f}"


def format_csv(rows: Sequence[Sequence[str | float]]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(format_csv_cell, row) for row in rows)
    return text.getvalue()
