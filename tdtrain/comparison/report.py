"""A finished comparison, and its `report.html`: one file with no script and no outside link."""

import base64
import io
import os
import warnings
from importlib import resources
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jinja2
import matplotlib
from matplotlib.figure import Figure

from tdtrain.comparison import tables
from tdtrain.comparison.folder import FORMAT, ComparisonFolder
from tdtrain.comparison.plots import figures
from tdtrain.errors import UsageError
from tdtrain.runs.folder import read_versioned
from tdtrain.terminal import number

if TYPE_CHECKING:
    import pandas as pd


class Comparison:
    """A comparison's folder, of this release or an earlier one. In Jupyter it shows its table and figures."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        folder = ComparisonFolder(Path(path))
        if not folder.result_file.is_file():
            raise UsageError(
                f"{folder.path} has no {folder.result_file.name}. If it is a comparison, resume it."
            )
        self.path: Path = folder.path
        self.result: dict[str, Any] = read_versioned(folder.result_file, FORMAT)
        """`comparison.json`."""

    @property
    def verdict(self) -> dict[str, Any]:
        """`best`, `tied`, `behind`, `ahead`, `beats_baseline`, `sentence`, `command` and `run`."""
        return self.result["verdict"]

    @property
    def rows(self) -> list[dict[str, Any]]:
        """All that is known of each candidate and baseline, the best first."""
        return self.result["rows"]

    @property
    def table(self) -> "pd.DataFrame":
        """A row for each candidate and baseline, with its standing, scores, interval and cost."""
        import pandas as pd

        return pd.DataFrame(
            {"name": row["name"], "standing": tables.standing(self.result, row), "val": row["val"]["mean"]}
            | {"test": row["test"]["mean"], "low": row["test"]["low"], "high": row["test"]["high"]}
            | {key: row[key] for key in ("parameters", "lr", "seconds")}
            for row in self.rows
        )

    def __repr__(self) -> str:
        return f"Comparison({str(self.path)!r}): {self.verdict['sentence']}"

    def _repr_html_(self) -> str:
        """The report's body alone: its styles would change the whole notebook."""
        return render_report(self.result).partition("<body>")[2].partition("</body>")[0]


def render_report(comparison: tables.Result) -> str:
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
