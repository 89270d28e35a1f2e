"""`report.html`: one file with no script and no outside link, made from `comparison.json` alone."""

import base64
import io
import warnings
from importlib import resources

import jinja2
import matplotlib
from matplotlib.figure import Figure

from tdtrain.analysis import tables
from tdtrain.analysis.plots import figures
from tdtrain.training.display import number


def render_report(comparison: tables.Comparison) -> str:
    source = resources.files(__package__).joinpath("report.html").read_text(encoding="utf-8")
    template = jinja2.Template(source, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    images = {name: _embedded(figure) for name, figure in figures(comparison).items()}
    return template.render(comparison=comparison, images=images, tables=tables, number=number)


def _embedded(figure: Figure) -> str:
    """Text stays text, so the browser's fonts draw the letters that matplotlib's lacks."""
    drawing = io.BytesIO()
    with (
        matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "tdtrain"}),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(drawing, format="svg", metadata={"Date": None, "Creator": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(drawing.getvalue()).decode()}"
