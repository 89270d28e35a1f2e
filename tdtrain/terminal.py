"""Messages and tables. Messages go through `logging`, and the command line prints them."""

import logging
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from tdtrain.distributed import DistInfo

log = logging.getLogger("tdtrain")
log.addFilter(lambda record: DistInfo.detect().rank == 0)  # every process would say the same


def say(text: str) -> None:
    log.info(text)


def warn(text: str) -> None:
    log.warning(text, extra={"style": "yellow"})


def say_facts(facts: dict[str, str]) -> None:
    width = max(map(len, facts), default=0)
    for name, value in facts.items():
        say(f"{name:<{width}}  {value}")


def console() -> Console:
    """Silent on all processes but the first. Users' text is never read as markup."""
    return Console(
        markup=False, highlight=False, emoji=False, soft_wrap=True, quiet=DistInfo.detect().rank > 0
    )


class _Printer(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        style = getattr(record, "style", None)
        if record.levelno >= logging.WARNING and not style:
            print(record.getMessage(), file=sys.stderr)
        else:
            console().print(record.getMessage(), style=style)


_PRINTER = _Printer()


@contextmanager
def printing(wanted: bool = True) -> Iterator[None]:
    """Print tdtrain's messages while entered."""
    level, handlers = log.level, log.handlers
    if wanted:
        log.setLevel(logging.INFO)
        log.handlers = [_PRINTER]
    try:
        yield
    finally:
        log.setLevel(level)
        log.handlers = handlers


def is_printing() -> bool:
    return _PRINTER in log.handlers


def table_text(titles: list[str], rows: list[list[str]]) -> str:
    """As wide as it needs to be: a number that is cut short would mislead."""
    table = Table(titles[0], box=box.SIMPLE_HEAD, padding=(0, 1, 0, 0), show_edge=False)
    for title in titles[1:]:
        table.add_column(title, justify="right")
    for row in rows:
        table.add_row(*row)
    page = Console(markup=False, highlight=False, emoji=False, width=10_000, color_system=None)
    lines = "".join(segment.text for segment in page.render(table)).splitlines()
    return "".join(f"\n{line.rstrip()}" for line in lines) + "\n"


def markdown_table(titles: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Aligned, so that it also reads well as it is. Cells stay text."""
    cells = [
        [re.sub(r"([\\`*|<>\[\]$~]|\b_|_\b)", r"\\\1", " ".join(cell.split())) for cell in row]
        for row in (titles, *rows)
    ]
    widths = [max(3, *map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "".join(f"| {' | '.join(map(str.ljust, row, widths))} |\n" for row in cells)


def number(value: Any) -> str:
    if value is None or value != value:
        return "-"
    return f"{value:,.0f}" if 1e4 <= abs(value) < 1e9 else f"{value:.4g}"


def duration(seconds: float) -> str:
    if seconds != seconds:
        return "-"
    for unit, size, limit in (("ms", 1e-3, 1), ("s", 1, 120), ("min", 60, 7200), ("h", 3600, 172_800)):
        if seconds < limit:
            return f"{seconds / size:.{1 if seconds < 10 * size else 0}f} {unit}"
    return f"{seconds / 86_400:,.0f} days"
