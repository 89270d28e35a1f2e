"""A finished comparison, and its report."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from matplotlib.figure import Figure

from tdtrain.comparison import plots, tables
from tdtrain.comparison.folder import ComparisonFolder
from tdtrain.comparison.pages import body, render
from tdtrain.errors import UsageError
from tdtrain.runs.folder import read_versioned
from tdtrain.runs.migrate.comparison import RESULT_FORMAT, upgraded_result
from tdtrain.terminal import markdown_table

if TYPE_CHECKING:
    import pandas as pd


class Comparison:
    """A comparison's folder. In Jupyter it shows its table and figures."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        folder = ComparisonFolder(Path(path))
        if not folder.result_file.is_file():
            raise UsageError(
                f"{folder.path} has no {folder.result_file.name}. If it is a comparison, resume it."
            )
        self.path: Path = folder.path
        self.result: dict[str, Any] = upgraded_result(read_versioned(folder.result_file, RESULT_FORMAT))
        """`comparison.json`."""

    @property
    def verdict(self) -> dict[str, Any]:
        """`recommended`, `best`, `tied`, `behind`, `ahead`, `beats_baseline`, and these in words."""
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
            {
                "name": row["name"],
                "kind": row["kind"],
                "standing": tables.standing(self.result, row),
                "val": row["val"]["mean"],
            }
            | {"test": row["test"]["mean"], "low": row["test"]["low"], "high": row["test"]["high"]}
            | {key: row[key] for key in ("parameters", "lr", "seconds")}
            | {key: row.get(key) for key in ("d_model", "flops", "memory")}
            | {"recommended": row["name"] == self.verdict["recommended"]}
            for row in self.rows
        )

    def figures(self) -> dict[str, Figure]:
        """Intervals, learning curves, and score against cost."""
        return plots.figures(self.result)

    def to_markdown(self) -> str:
        """The table that the command prints."""
        return markdown_table(*tables.grid(self.result))

    def to_latex(self) -> str:
        """The same, as a `tabular` that needs the booktabs package."""
        return tables.latex(*tables.grid(self.result))

    def __repr__(self) -> str:
        return f"Comparison({str(self.path)!r}): {self.verdict['sentence']}"

    def _repr_html_(self) -> str:
        return body(render_report(self.result))


def render_report(comparison: tables.Result, figures: dict[str, Figure] | None = None) -> str:
    return render("comparison.html", figures or plots.figures(comparison), comparison=comparison)
