"""Learning curves."""

from matplotlib.figure import Figure

from tdtrain.figures.style import literal, new_figure


def curves_figure(
    rows: list[dict[str, float]], metric: str, baselines: dict[str, float], best_step: int
) -> Figure:
    """The training loss, and the validation metric beside the baselines' levels."""
    figure = new_figure(9, 3.2)
    training, validation = figure.subplots(1, 2)
    for axes, column, title in (
        (training, "train/loss", "training loss"),
        (validation, f"val/{metric}", f"validation {metric}"),
    ):
        logged = [row for row in rows if column in row]
        values = [row[column] for row in logged]
        axes.plot([row["step"] for row in logged], values, marker="." if axes is validation else None)
        axes.set(title=literal(title), xlabel="step")
        if values and 0 < 20 * min(values) < max(values):
            axes.set_yscale("log")
    for index, (name, level) in enumerate(baselines.items()):
        validation.axhline(level, color=f"C{index + 1}", linestyle="--", linewidth=1, label=literal(name))
    validation.axvline(best_step, color="grey", linestyle=":", linewidth=1, label="tested weights")
    validation.legend(frameon=False, fontsize="small")
    return figure
