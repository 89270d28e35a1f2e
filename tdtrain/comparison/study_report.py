"""A finished study: its tidy table, where the lead changes hands, and its report."""

import itertools
import os
from collections import defaultdict
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from matplotlib.figure import Figure

from tdtrain.comparison import tables
from tdtrain.comparison.pages import body, render, save_figures, save_tables
from tdtrain.comparison.report import Comparison
from tdtrain.comparison.scaling import SIZE_KEYS, power_laws, scaling_figures
from tdtrain.comparison.study_plots import Series, study_figures
from tdtrain.comparison.tables import as_text, label
from tdtrain.errors import UsageError
from tdtrain.files import write_csv, write_text
from tdtrain.runs.folder import read_versioned, reading
from tdtrain.terminal import markdown_table

if TYPE_CHECKING:
    import pandas as pd

STUDY_FILE, STUDY_FORMAT = "study.json", 1


class Study:
    """A study's folder, with a comparison for each setting. In Jupyter it shows its table and figures."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path: Path = Path(path).expanduser()
        if not (self.path / STUDY_FILE).is_file():
            raise UsageError(f"{self.path} has no {STUDY_FILE}, so it is not a study.")
        stored = read_versioned(self.path / STUDY_FILE, STUDY_FORMAT)
        with reading(self.path / STUDY_FILE):
            self.settings: list[dict[str, Any]] = [stored["settings"][index] for index in stored["shown"]]
            """The swept keys of each comparison."""
        self.comparisons: list[Comparison] = [Comparison(self.path / str(index)) for index in stored["shown"]]

    @property
    def table(self) -> "pd.DataFrame":
        """`study.csv`: a row for each setting and candidate or baseline."""
        import pandas as pd

        parts = []
        for setting, comparison in zip(self.settings, self.comparisons, strict=True):
            keys = {
                key: as_text(value) if isinstance(value, list | dict) else value
                for key, value in setting.items()
            }
            own = comparison.table.rename(columns={"name": "candidate", "test": "score"})
            own = own.assign(metric=comparison.result["metric"])
            lead = pd.DataFrame({"setting": int(comparison.path.name)} | keys, own.index)
            parts.append(pd.concat([lead, own], axis=1))
        return pd.concat(parts, ignore_index=True)

    @property
    def lead_changes(self) -> list[str]:
        """A sentence for each place where another candidate becomes the best on validation."""
        found = []
        for series in self._series:
            within = f"With {series.title}, the" if series.title else "The"
            for (before, earlier), (after, later) in itertools.pairwise(
                zip(series.ticks, series.results, strict=True)
            ):
                old, new = earlier["verdict"], later["verdict"]
                if None not in (old["best"], new["best"]) and old["best"] != new["best"]:
                    is_clear = new["best"] in old["behind"] and old["best"] in new["behind"]
                    doubt = "" if is_clear else ", but they are not clearly apart on both sides"
                    where = f"between {series.key}={before} and {after}"
                    found.append(f"{within} lead passes from {old['best']} to {new['best']} {where}{doubt}.")
        return found

    @property
    def slopes(self) -> "pd.DataFrame":
        """In a study over model sizes: each candidate's `slope` of log error `against` log size."""
        import pandas as pd

        rows = [
            (series.title, law.candidate, law.against, law.slope, len(law.sizes))
            for series in self._size_series
            for law in power_laws(series)
        ]
        return pd.DataFrame(rows, columns=["setting", "candidate", "against", "slope", "points"])

    def figures(self) -> dict[str, Figure]:
        """Score and cost against the swept key, and over model sizes the error against size."""
        return study_figures(self._series) | scaling_figures(self._size_series)

    def to_markdown(self) -> str:
        """Each candidate's test score and interval, for each setting."""
        return markdown_table(*self._grid())

    def to_latex(self) -> str:
        """The same, as a `tabular` that needs the booktabs package."""
        return tables.latex(*self._grid())

    def __repr__(self) -> str:
        return f"Study({str(self.path)!r}): {len(self.settings)} settings of {', '.join(self.settings[0])}"

    def _repr_html_(self) -> str:
        return body(self._page(self.figures()))

    def _page(self, figures: dict[str, Figure]) -> str:
        parts = list(zip(map(label, self.settings), self.comparisons, strict=True))
        return render("study.html", figures, study=self, parts=parts, grid=self._grid())

    def _grid(self) -> tuple[list[str], list[list[str]]]:
        rows = (row for comparison in self.comparisons for row in tables.by_kind(comparison.rows))
        columns = list(dict.fromkeys((row["name"], row["kind"]) for row in rows))
        lines = []
        for setting, comparison in zip(self.settings, self.comparisons, strict=True):
            scores = {(row["name"], row["kind"]): tables.with_span(row["test"]) for row in comparison.rows}
            cells = [
                comparison.verdict["recommended"] or "-",
                *(scores.get(column, "-") for column in columns),
            ]
            lines.append([*map(as_text, setting.values()), comparison.result["metric"], *cells])
        return [*self.settings[0], "test", "recommended", *(name for name, _ in columns)], lines

    @cached_property
    def _series(self) -> list[Series]:
        return self._series_along([*self.settings[0]])

    @cached_property
    def _size_series(self) -> list[Series]:
        keys = [key for key in self.settings[0] if key.startswith(SIZE_KEYS)]
        return self._series_along(keys) if keys else []

    def _series_along(self, keys: list[str]) -> list[Series]:
        """That of `keys` with the most values runs along each; the other swept keys tell them apart."""
        counts = {key: len({as_text(setting[key]) for setting in self.settings}) for key in keys}
        key = max(counts, key=lambda key: (counts[key], key != "task"))
        groups = defaultdict(list)
        for setting, comparison in zip(self.settings, self.comparisons, strict=True):
            others = label({name: value for name, value in setting.items() if name != key})
            groups[others].append((setting[key], comparison.result))
        series = []
        for title, points in groups.items():
            if all(type(value) in (int, float) for value, _ in points):
                points.sort(key=lambda point: point[0])
            values, results = map(list, zip(*points, strict=True))
            series.append(Series(key, title, values, list(map(as_text, values)), results))
        return series


def write_report(study: Study) -> None:
    figures = study.figures()
    write_csv(study.path / "study.csv", study.table)
    if len(slopes := study.slopes):
        write_csv(study.path / "tables" / "slopes.csv", slopes)
    save_figures(study.path, figures)
    save_tables(study.path / "tables" / "study", study)
    write_text(study.path / "report.html", study._page(figures))
