"""What the reports of comparisons and studies share. A report is one file, with no script."""

import base64
import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jinja2
import matplotlib
from matplotlib.figure import Figure

from tdtrain.comparison import tables
from tdtrain.figures.style import save_figure
from tdtrain.files import write_bytes, write_text
from tdtrain.terminal import number

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("tdtrain.comparison"), autoescape=True, trim_blocks=True, lstrip_blocks=True
)


def render(template: str, figures: dict[str, Figure], **values: Any) -> str:
    images = {
        name: f"data:image/svg+xml;base64,{base64.b64encode(_svg(figure)).decode()}"
        for name, figure in figures.items()
    }
    return _TEMPLATES.get_template(template).render(images=images, tables=tables, number=number, **values)


def body(page: str) -> str:
    """For a notebook, all of which the page's styles would change."""
    return page.partition("<body>")[2].partition("</body>")[0]


def save_figures(folder: Path, figures: dict[str, Figure]) -> None:
    for name, figure in figures.items():
        write_bytes(folder / "figures" / f"{name}.svg", _svg(figure))
        with _any_letters():
            save_figure(figure, folder / "figures" / f"{name}.png")


def save_tables(stem: Path, source: Any) -> None:
    write_text(stem.with_suffix(".md"), source.to_markdown())
    write_text(stem.with_suffix(".tex"), source.to_latex())


def _svg(figure: Figure) -> bytes:
    """Text stays text, so the viewer's fonts draw the letters that matplotlib's lacks."""
    drawing = io.BytesIO()
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "tdtrain"}), _any_letters():
        figure.savefig(drawing, format="svg", metadata={"Date": None, "Creator": None})
    return drawing.getvalue()


@contextmanager
def _any_letters() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield
