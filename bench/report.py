"""Puts the figures of build/bench.json into docs/benchmarks.md, and draws its chart.

Given the names of rows, it changes only their lines, and leaves the chart.
"""

import re
import sys

from bench import chart, results, table
from bench.figures import Figure
from bench.rows import ROWS

PAGE = results.ROOT / "docs/benchmarks.md"


def main() -> None:
    measured = results.load()
    only = " ".join(sys.argv[1:]).replace(",", " ").split()
    if missing := [name for name in only or ROWS if name not in measured]:
        sys.exit(f"Some rows have no result; run `make bench ONLY={','.join(missing)}` first.")
    if only:
        _replace_lines([figure for name in only for figure in measured[name].figures])
        return
    if len(commits := {measured[name].commit for name in ROWS}) > 1:
        for commit in sorted(commits):
            rows = (name for name in ROWS if measured[name].commit == commit)
            print(f"Measured on {commit}: {', '.join(rows)}", file=sys.stderr)
    figures = [figure for name in ROWS for figure in measured[name].figures]
    page = PAGE.read_text()
    training, sharing = measured["goodput"].figures, measured["sharing"].figures
    sections = {
        "Beside the peers": [
            it for it in figures if not it.growth and it not in training + sharing
        ],
        "Training through faults": training,
        "Sharing a cluster": sharing,
        "Growth": [it for it in figures if it.growth],
    }
    for heading, section in sections.items():
        lines = table.lines(section)
        old = re.search(rf"^## {heading}\n.*?((?:^\|[^\n]*\n)+)", page, re.M | re.S)
        if old is None:
            sys.exit(f"{PAGE} has no table under the heading {heading}.")
        page = page[: old.start(1)] + "\n".join([table.HEADER, *lines, ""]) + page[old.end(1) :]
    PAGE.write_text(page)
    chart.draw(figures, PAGE.with_suffix(".svg"))


def _replace_lines(figures: list[Figure]) -> None:
    page = PAGE.read_text()
    for figure, line in zip(figures, table.lines(figures), strict=True):
        old = re.search(rf"^\| {re.escape(figure.title)} \|.*", page, re.M)
        if old is None:
            sys.exit(f"{PAGE} has no line for {figure.title}; add one that starts with that.")
        page = page[: old.start()] + line + page[old.end() :]
    PAGE.write_text(page)


if __name__ == "__main__":
    main()
