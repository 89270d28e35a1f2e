"""Error against lead time, the energy spectrum, and an animation."""

import io
from collections.abc import Sequence

import numpy as np
import torch
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from PIL import Image
from torch import Tensor

from tdtrain.figures.fields import draw_plane
from tdtrain.figures.style import literal, new_figure
from tdtrain.lattice.geometry import Lattice

MOST_PANELS, MOST_LINES, MOST_FRAMES, MOST_PIXELS = 4, 30, 48, 512
FRAME_MILLISECONDS = 250
OFF_SCALE = 1e30  # beyond this, a log axis cannot place its ticks


def lead_time_figure(model: np.ndarray, persistence: np.ndarray, blown_up: int) -> Figure:
    """Both are `(trajectories, steps)`."""
    figure, steps = new_figure(5.5, 3.6), np.arange(1, model.shape[1] + 1)
    axes = figure.subplots()
    axes.plot(steps, _drawable(model[:MOST_LINES].T), color="C0", alpha=0.2, linewidth=0.8)
    axes.plot(steps, _drawable(model.mean(0)), "o-", color="C0", markersize=3, label="model")
    axes.plot(steps, _drawable(persistence.mean(0)), "--", color="0.4", label="persistence")
    title = (
        f"{blown_up:,} of {len(model):,} rollouts blew up" if blown_up else "Mean, and single trajectories"
    )
    axes.set(xlabel="steps ahead", ylabel="VRMSE", yscale="log", title=title)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.legend()
    return figure


def energy_spectrum(frames: Tensor, lattice: Lattice) -> Tensor:
    """`(B, wavenumbers, C)`: half the mean square in each shell, in turns over the longest axis."""
    values = torch.where(lattice.mask.unsqueeze(-1), frames.double(), 0)
    longest, axes = max(lattice.shape), list(range(1, 1 + lattice.rank))
    for axis, length, wraps in zip(axes, lattice.shape, lattice.wraps, strict=True):
        if not wraps and length > 2:  # or the jump between its ends would leak into every wavenumber
            taper = torch.hann_window(length, dtype=values.dtype)
            values = (values.movedim(axis, -1) * taper / taper.square().mean().sqrt()).movedim(-1, axis)
    energy = torch.fft.fftn(values, dim=axes, norm="forward").abs().square().flatten(1, -2) / 2
    waves = torch.meshgrid(*(torch.fft.fftfreq(length) * longest for length in lattice.shape), indexing="ij")
    shells = torch.stack(waves).norm(dim=0).round().long().flatten()
    total = energy.new_zeros(len(energy), int(shells.max()) + 1, energy.shape[-1]).index_add(
        1, shells, energy
    )
    return total[:, : longest // 2 + 1]


def spectrum_figure(spectra: np.ndarray, channels: Sequence[str], step: int) -> Figure:
    """`spectra` is the truth's and the model's, `(2, wavenumbers, C)`."""
    shown = channels[:MOST_PANELS]
    figure, waves = new_figure(1 + 3.6 * len(shown), 3.6), np.arange(1, spectra.shape[1])
    for c, (axes, name) in enumerate(
        zip(figure.subplots(1, len(shown), squeeze=False)[0], shown, strict=True)
    ):
        axes.plot(waves, _drawable(spectra[0, 1:, c]), color="0.2", label="truth")
        axes.plot(waves, _drawable(spectra[1, 1:, c]), color="C0", label="model")
        axes.set(xscale="log", yscale="log", xlabel="wavenumber", ylabel="energy", title=literal(name))
    figure.axes[0].legend()
    figure.suptitle(f"Spectrum at step {step}")
    return figure


def middle_plane(y: Tensor, prediction: Tensor) -> np.ndarray:
    """The first channel of both, `(2, *shape[:2])`, thinned to what a screen shows."""
    both = torch.stack([y[..., 0], torch.where(y[..., 0].isnan(), torch.nan, prediction[..., 0])])
    both = both[..., both.shape[-1] // 2] if both.ndim == 4 else both
    return (
        both[(slice(None), *(slice(None, None, -(-n // MOST_PIXELS)) for n in both.shape[1:]))].numpy().copy()
    )


def animation(planes: Sequence[np.ndarray], axis_names: Sequence[str], channel: str) -> bytes:
    """A GIF of the truth beside the prediction, on the truth's scale."""
    low, high = np.nanmin([plane[0] for plane in planes]), np.nanmax([plane[0] for plane in planes])
    limits = (float(low), float(high)) if low < high else (float(low) - 1, float(high) + 1)
    figure, images = new_figure(7.5, 3.3), []
    canvas, panels = FigureCanvasAgg(figure), figure.subplots(1, 2)
    for axes, title, plane in zip(panels, ("truth", "prediction"), planes[0], strict=True):
        if plane.ndim == 2:
            draw_plane(axes, np.zeros_like(plane), axis_names, title, limits, "RdBu_r")
        else:
            axes.plot(np.zeros_like(plane))
            axes.set(title=title, xlabel=literal(axis_names[0]), ylim=limits)
    for step in range(0, len(planes), -(-len(planes) // MOST_FRAMES)):
        for axes, plane in zip(panels, planes[step].clip(-OFF_SCALE, OFF_SCALE), strict=True):
            (axes.images[0].set_data if plane.ndim == 2 else axes.lines[0].set_ydata)(plane)
        figure.suptitle(literal(f"{channel}, step {step + 1}"))
        canvas.draw()
        figure.set_layout_engine("none")  # so that the panels stay still
        images.append(
            Image.fromarray(np.array(canvas.buffer_rgba()))
            .convert("RGB")
            .quantize(method=Image.Quantize.FASTOCTREE)
        )
    gif = io.BytesIO()
    images[0].save(gif, "GIF", save_all=True, append_images=images[1:], duration=FRAME_MILLISECONDS, loop=0)
    return gif.getvalue()


def _drawable(values: np.ndarray) -> np.ndarray:
    return np.where(values < OFF_SCALE, values.clip(min=1 / OFF_SCALE), np.nan)
