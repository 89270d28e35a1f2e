"""The suite's tables and figure."""

import statistics
from pathlib import Path
from typing import Any

import pandas as pd
from data_sets import SET_ASIDE, TUNING
from problem import Outcome

from tdtrain.figures.style import new_figure, save_figure

PARTS = {"Set aside": SET_ASIDE, "Tuned on": TUNING}


def row_of(outcomes: dict[str, Outcome]) -> dict[str, Any]:
    """The rival is whichever did best on the test, which favours the rivals."""
    ours = outcomes["tdtrain"]
    rivals = {rival: own["error"] for rival, own in outcomes.items() if rival != "tdtrain"}
    best = min(rivals, key=rivals.__getitem__, default="")
    return {
        "rival": best,
        "rival_error": rivals.get(best, float("nan")),
        "coverage": float("nan"),
        "over_baseline": max(ours["own_error"], ours["least_error"])
        / max(ours["baseline_error"], ours["least_error"]),
    } | ours


def markdown(title: str, rows: pd.DataFrame) -> str:
    header = (
        "Data",
        "Error",
        "tdtrain",
        "Best rival",
        "Ratio",
        "Over its best baseline",
        "80% interval covers",
    )
    lines = [header, ("---", "---", "--:", "---", "--:", "--:", "--:")]
    for name, row in rows.iterrows():
        rival, coverage = f"{row.rival} {row.rival_error:.4g}", f"{row.coverage:.0%}".replace("nan%", "")
        ratios = f"{row.ratio:.2f}", f"{row.over_baseline:.2f}"
        lines.append((f"`{name}`", row.metric, f"{row.error:.4g}", rival, *ratios, coverage))
    ratio, over = (f"{statistics.geometric_mean(rows[name]):.2f}" for name in ("ratio", "over_baseline"))
    lines.append(("mean", "", "", "", ratio, over, f"{rows.coverage.mean():.0%}".replace("nan%", "")))
    return f"### {title}\n\n" + "".join(f"| {' | '.join(line)} |\n" for line in lines)


def draw(parts: dict[str, pd.DataFrame], file: Path) -> None:
    heights = [len(rows) + 1 for rows in parts.values()]
    figure = new_figure(7.5, 1 + 0.22 * sum(heights))
    plots = figure.subplots(len(parts), sharex=True, height_ratios=heights, squeeze=False)[:, 0]
    for plot, (title, rows) in zip(plots, parts.items(), strict=True):
        rows = rows.sort_values("ratio", ascending=False)
        labels = [f"{name}, beside {rival}" for name, rival in rows.rival.items()]
        plot.barh(labels, rows.ratio - 1, left=1, color=["C0" if ratio < 1 else "C3" for ratio in rows.ratio])
        plot.axvline(1, color="0.2", linewidth=1)
        plot.set_title(title, loc="left", fontsize="medium")
        plot.tick_params("y", labelsize="small")
    plots[-1].set(xscale="log", xlabel="tdtrain's error over the best rival's")
    plots[-1].set_xticks(ticks := [0.5, 0.7, 1, 1.5, 2, 3, 5, 9], [f"{tick:g}" for tick in ticks])
    plots[-1].minorticks_off()
    save_figure(figure, file)


def report(scores: dict[str, dict[str, Outcome]], out: Path) -> None:
    table = pd.DataFrame.from_dict({name: row_of(own) for name, own in scores.items()}, orient="index")
    table["ratio"] = table.error.clip(table.least_error) / table.rival_error.clip(table.least_error)
    parts = {title: table[table.index.isin(names)] for title, names in PARTS.items()}
    parts = {title: rows for title, rows in parts.items() if len(rows)}
    text = "\n".join(markdown(title, rows) for title, rows in parts.items())
    (out / "suite.md").write_text(text)
    print(f"\n{text}")
    if table.ratio.notna().all():
        draw(parts, out / "suite.png")
