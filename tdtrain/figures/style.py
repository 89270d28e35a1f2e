"""What all figures share."""

from pathlib import Path

from matplotlib.figure import Figure

from tdtrain.files import replacing


def new_figure(width: float, height: float) -> Figure:
    """A figure outside pyplot's global state, so it needs no display and no closing."""
    return Figure(figsize=(width, height), dpi=120, layout="constrained")


def literal(text: object) -> str:
    """A user's label, kept from being read as mathematics."""
    return str(text).replace("$", r"\$")


def save_figure(figure: Figure, path: Path) -> None:
    with replacing(path) as partial:
        figure.savefig(partial, format=path.suffix.lstrip(".") or "png")
