"""LaTeX rendering of tables. The output needs the booktabs package."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import replace
from string import Template, ascii_letters

from ray_experiments.analysis.formatting import (
    DIGITS,
    SUPERSCRIPTS,
    format_instance_score,
    format_list,
    format_percent,
    format_value,
    get_symbol,
)
from ray_experiments.analysis.report import explanations, tables
from ray_experiments.analysis.report.tables import Table, format_mean_score
from ray_experiments.analysis.statistics.summary import Summary

# A float cannot break across pages, so a longer table is split. 30 rows fit a page at 12 points.
MAX_ROWS_PER_FLOAT = 30

_GREEK_LETTERS = dict(
    zip(
        "αβγδεϵζηθικλμµνξπρστυφχψωΓΔΘΛΞΠΣΦΨΩ",
        """alpha beta gamma delta varepsilon epsilon zeta eta theta iota kappa lambda mu mu nu xi pi
        rho sigma tau upsilon phi chi psi omega Gamma Delta Theta Lambda Xi Pi Sigma Phi Psi
        Omega""".split(),  # noqa: SIM905
        strict=True,
    )
)
_MATH_SYMBOLS = {
    **{"±": "pm", "×": "times", "÷": "div", "·": "cdot", "∞": "infty", "√": "surd"},
    **{"≤": "leq", "≥": "geq", "≠": "neq", "≈": "approx", "→": "rightarrow", "←": "leftarrow"},
}
# The combining accents that LaTeX's default font encoding has, and their commands.
_ACCENTS = dict(
    zip(
        "\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0327",
        "`'^~=u.\"rHvc",
        strict=True,
    )
)
_ACCENTED_LETTERS = {
    composed: f"\\{command}{{{letter}}}"
    for letter in ascii_letters
    for accent, command in _ACCENTS.items()
    if len(composed := unicodedata.normalize("NFC", letter + accent)) == 1
}
# `report/downloads.js` receives the next four constants, for the tables that a reader filters, and
# applies them as this module does.
REPLACEMENTS = {
    **{character: "\\" + character for character in "&%$#_{}"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    # At the start of a row, either would be an argument of the preceding line break.
    **{"[": "{[}", "*": "{*}"},
    **dict.fromkeys("\n\r\t\xa0", " "),
    **{"−": "$-$", "–": "--", "—": "---", "…": r"\dots{}", "°": r"$^\circ$"},
    "†": r"$^\dagger$",
    **{"\u2018": "`", "\u2019": "'", "“": "``", "”": "''"},
    **{"ß": r"\ss{}", "æ": r"\ae{}", "Æ": r"\AE{}", "ø": r"\o{}", "Ø": r"\O{}"},
    **{"œ": r"\oe{}", "Œ": r"\OE{}", "ł": r"\l{}", "Ł": r"\L{}"},
    **{sign: f"$\\{name}$" for sign, name in (_GREEK_LETTERS | _MATH_SYMBOLS).items()},
    **_ACCENTED_LETTERS,
}
_NUMBER = rf"-?(?:∞|\d[\d.]*(?:e[-+]\d+|[{SUPERSCRIPTS}]+)?)"
_INTERVAL = rf"\[{_NUMBER}, {_NUMBER}\]"
# An interval, or a number with any standard error or interval, and any mark.
NUMERIC_CELL = rf"(?:{_INTERVAL}|{_NUMBER}(?: ± {_NUMBER}| {_INTERVAL})?(?: [*†])?)"
MATH_REPLACEMENTS = {
    "±": r"\pm",
    "∞": r"\infty",
    " [": r"\ [",
    " *": r"\,{}^*",
    " †": r"\,{}^\dagger",
}
FRAME = Template(r"""% Needs \usepackage{booktabs}
% With \usepackage{graphicx}, a wide table shrinks to fit.
\begin{table}
  \centering${counter}
  \caption{${caption}.}
  \smallskip
  \providecommand{\resizebox}[3]{#3}%
  \resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%
  \begin{tabular}{${columns}}
    \toprule
${heading}
    \midrule
${body}
    \bottomrule
  \end{tabular}}
\end{table}""")


def render_best_instances(summary: Summary) -> str:
    """Render each algorithm's best instance, with a column for each parameter."""
    leaderboard, rows = summary.leaderboard, []
    for index, row in enumerate(leaderboard.rows.to_dict("records")):
        cells = {"Algorithm": row["algorithm"]}
        for name in summary.displayed_parameters:
            cells[get_symbol(name)] = (
                format_value(row[name]) if summary.has_value(row, name) else ""
            )
        cells[summary.score_label] = format_instance_score(row, summary.score)
        if leaderboard.fresh.any():
            was_rerun = leaderboard.fresh[index]
            cells["On fresh runs"] = (
                format_mean_score(leaderboard.scores[index]) if was_rerun else ""
            )
        if tables.has_unequal_run_counts(summary):
            cells["Runs"] = str(row["runs"])
        rows.append(cells)
    rows += [{"Algorithm": name} for name in tables.find_algorithms_without_winner(summary)]
    for cells in rows:
        cells["Unstable"] = format_percent(summary.unstable_shares[cells["Algorithm"]])
    caption = (
        f"{summary.name}: each algorithm's best instance on {summary.task} "
        f"({explanations.describe_size(summary)}; {summary.direction}): its {summary.measure} "
        "with one standard error, and the share of the algorithm's instances that are unstable"
    )
    tie_notes = [explanations.describe_tie(summary), *explanations.describe_algorithm_ties(summary)]
    caption = ". ".join([caption, *(note.removesuffix(".") for note in tie_notes if note)])
    return render_table(Table(caption, rows))


def render_overview_table(table: Table, summaries: Sequence[Summary]) -> str:
    """Render a table about all of `summaries`' tasks, with its definitions in the caption."""
    tasks = format_list([summary.task for summary in summaries], max_count=6)
    measures = format_list(dict.fromkeys(summary.measure for summary in summaries))
    terms = [
        f"{term[0].upper()}{term[1:]}: {meaning}"
        for term, meaning in table.terms.items()
        if term != "instance"
    ]
    opening = f"{summaries[0].name} ({measures} on {tasks}): {table.caption}"
    return render_table(replace(table, caption=". ".join([opening, *terms])))


def render_table(table: Table) -> str:
    """Render `table` as floats of at most MAX_ROWS_PER_FLOAT rows that share one number."""
    headings, lines = table.headings, []
    for index, row in enumerate(table.cells):
        cells = {heading: format_cell(text) for heading, text in zip(headings, row, strict=True)}
        lines.append(
            _format_row(
                rf"\textbf{{\boldmath {cell}}}" if (index, heading) in table.emphasized else cell
                for heading, cell in cells.items()
            )
        )
    floats = [
        FRAME.substitute(
            counter=r"\addtocounter{table}{-1}" if start else "",
            caption="Continued" if start else escape_text(table.caption),
            columns="l" * table.label_count + "r" * (len(headings) - table.label_count),
            heading=_format_row(map(escape_text, table.headings)),
            body="\n".join(lines[start : start + MAX_ROWS_PER_FLOAT]),
        )
        for start in range(0, max(1, len(lines)), MAX_ROWS_PER_FLOAT)
    ]
    # LaTeX fails if too many floats are pending, and \clearpage outputs them.
    return "\n\\clearpage\n".join(floats)


def format_cell(text: str) -> str:
    """Format a cell. A NUMERIC_CELL is set in math mode."""
    if not re.fullmatch(NUMERIC_CELL, text, re.ASCII):
        return escape_text(text) or "--"
    formula = re.sub(r"e\+?(-?)0*(\d+)", r" \\times 10^{\1\2}", text)
    formula = re.sub(f"[{SUPERSCRIPTS}]+", _format_exponent, formula)
    for symbol, command in MATH_REPLACEMENTS.items():
        formula = formula.replace(symbol, command)
    return f"${formula}$"


def escape_text(text: str) -> str:
    """Escape `text` as ASCII. A character that pdflatex lacks becomes its code point."""
    escaped = "".join(REPLACEMENTS.get(character, character) for character in text)
    escaped = re.sub(f"[{SUPERSCRIPTS}]+", lambda power: f"${_format_exponent(power)}$", escaped)
    return re.sub("[^ -~]", lambda match: f"(U+{ord(match[0]):04X})", escaped)


def _format_row(cells: Iterable[str]) -> str:
    return rf"    {' & '.join(cells)} \\"


def _format_exponent(power: re.Match[str]) -> str:
    return "^{" + power[0].translate(str.maketrans(SUPERSCRIPTS, DIGITS)) + "}"
