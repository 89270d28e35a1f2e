"""Small seeded lattices, batches and stacks, in float64."""

from typing import NamedTuple

import references
import torch

from tdtrain import AxialKernel, AxialScan, Flatten, Lattice, ScanPlan, Window
from tdtrain.mixers import MIXERS

WIDTH, HEADS = 8, 2
SHAPES = {1: (5,), 2: (3, 4), 3: (2, 3, 2), 4: (2, 1, 3, 2), 5: (2, 2, 1, 2, 2)}
SETTINGS = [
    (time, mask)
    for time in (False, True)
    for mask in ("dense", "fixed", "per_sample", "per_step")
    if time or mask != "per_step"
]


class Scene(NamedTuple):
    lattice: Lattice
    x: torch.Tensor
    """NaN and infinity at absent cells."""
    present: torch.Tensor | None
    exists: torch.Tensor


def scene(shape, time=False, mask="dense", *, batch=2, steps=3, width=WIDTH, share=0.6, seed=0, rings=()):
    """A `per_step` mask also narrows a fixed one."""
    torch.manual_seed(seed)
    valid = None
    if mask in ("fixed", "per_step"):
        valid = torch.rand(shape) < share
        valid.view(-1)[0], valid.view(-1)[-1] = False, True
    lattice = Lattice(shape, valid=valid, time=time, periodic=[f"axis{axis}" for axis in rings])
    dims = (batch, *[steps] * time, *shape)
    present = None
    if mask == "per_sample":
        present = (torch.rand(batch, *[1] * time, *shape) < share).expand(dims)
    if mask == "per_step":
        present = torch.rand(dims) < 0.8
    exists = lattice.mask.expand(dims) if present is None else lattice.mask & present
    junk = torch.tensor([torch.nan, torch.inf, -torch.inf])[torch.randint(3, (*dims, width))]
    x = torch.where(exists[..., None], torch.randn(*dims, width, dtype=torch.float64), junk)
    return Scene(lattice, x, present, exists)


def small_mixer(name):
    sizes = {
        "attention": {"n_heads": HEADS},
        "conv": {"levels": 2},
        "longconv": {"taps": 2},
        "s4d": {"d_state": 4},
        "mamba": {"d_head": 4},
    }
    return MIXERS[name](WIDTH, **sizes.get(name, {})) if isinstance(name, str) else name()


def stack_and_reference(composition, mixer, lattice, plan=None, causal=True, **options):
    """A stack, and its naive twin as a function of `(x, exists)`. `mixer` is a name or a factory."""
    mixers = []

    def factory():
        mixers.append(small_mixer(mixer))
        return mixers[-1]

    axes = lattice.long_axes or lattice.axis_names
    plan = plan or ScanPlan.cyclic(axes, len(axes) if composition == "axial" else 2)
    kind = {"flatten": Flatten, "axial": AxialScan, "kernel": AxialKernel, "window": Window}[composition]
    if composition == "window":
        options = {"window": 2} | options
    stack = kind(factory, plan, lattice, WIDTH, causal=causal, **{"n_heads": HEADS} | options).double()

    def reference(x, exists):
        if composition == "kernel":
            return references.kernel(stack, mixers, x, exists, causal)
        if composition == "axial":
            return references.axial(mixers, plan, lattice, x, exists, causal)
        if composition == "window" or "scan" in options:
            window, scan = options.get("window", 99), options.get("scan", "raster")
            return references.windows(mixers, lattice, x, exists, causal, window, scan, stack.join_time)
        return references.flatten(mixers, lattice, x, exists, causal)

    return stack, reference


@torch.no_grad()
def shaken(module):
    """With gains, offsets and small weights that a reference could not get away with ignoring."""
    for weight in module.parameters():
        weight.add_(0.2 * torch.randn_like(weight))
    return module


def gradients(y, leaves):
    """Of a fixed random projection of `y`. Raises if a leaf gets none."""
    weights = torch.randn(y.shape, generator=torch.Generator().manual_seed(0)).to(y)
    return torch.autograd.grad((y * weights).sum(), list(leaves))


def assert_exact(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-10, rtol=1e-10)
