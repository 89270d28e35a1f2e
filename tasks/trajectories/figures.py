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

from tdtrain.data.share import WHOLE, Share
from tdtrain.figures.fields import draw_plane
from tdtrain.figures.style import literal, new_figure
from tdtrain.lattice.geometry import Lattice
from tdtrain.lattice.slab import Slab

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


def energy_spectrum(frames: Tensor, lattice: Lattice, share: Share = WHOLE) -> Tensor:
    """`(B, wavenumbers, C)`: half the mean square in each shell, in turns over the longest axis."""
    values = torch.where(share.cut(lattice.mask, 0).unsqueeze(-1), frames.double(), 0).movedim(0, -2) + 0j
    longest, cut, across = max(lattice.shape), Slab(lattice.shape).axis, torch.zeros(1)
    for axis, (length, wraps) in enumerate(zip(lattice.shape, lattice.wraps, strict=True)):
        if axis != cut:
            values = _transformed(values, axis, wraps)
            across = (across[:, None] + (torch.fft.fftfreq(length) * longest).square()).flatten()
    lines = values.movedim(cut, -3).reshape(len(across), -1, *values.shape[-2:])
    lines = torch.view_as_complex(share.whole_lines(torch.view_as_real(lines)))
    total = torch.zeros(2 * longest, *values.shape[-2:], dtype=torch.float64)
    if len(lines):
        energy = _transformed(lines, 1, lattice.wraps[cut]).abs().square().flatten(0, 1) / 2
        waves = across[share.span(len(across)), None] + (torch.fft.fftfreq(longest) * longest).square()
        total.index_add_(0, waves.sqrt().round().long().flatten(), energy)
    return share.summed(total[: longest // 2 + 1]).movedim(0, 1)


def _transformed(values: Tensor, dim: int, wraps: bool) -> Tensor:
    if not wraps and values.shape[dim] > 2:  # or the jump between its ends would leak into every wavenumber
        taper = torch.hann_window(values.shape[dim], dtype=torch.float64)
        values = (values.movedim(dim, -1) * taper / taper.square().mean().sqrt()).movedim(-1, dim)
    return torch.fft.fft(values, dim=dim, norm="forward")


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


def middle_plane(y: Tensor, prediction: Tensor, lattice: Lattice, share: Share) -> np.ndarray:
    """The first channel of both, `(2, *shape[:2])`, thinned to what a screen shows."""
    both = torch.stack([y[..., 0], torch.where(y[..., 0].isnan(), torch.nan, prediction[..., 0])])
    thinned = [slice(None, None, -(-n // MOST_PIXELS)) for n in lattice.shape[:2]]
    plane = share.planes(both, 1, *thinned, *(slice(n // 2, n // 2 + 1) for n in lattice.shape[2:]))
    return plane.reshape(plane.shape[:3]).numpy().copy()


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
