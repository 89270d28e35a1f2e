"""Seeded models, masks and batches, each run whole and split."""

import copy
import random

import torch
from torch import distributed, nn

from tdtrain import Lattice, LatticeModel, UsageError
from tdtrain.compose import Composition
from tdtrain.costs.meter import MemoryMeter
from tdtrain.mixers import MIXERS
from tdtrain.ops.padding import zero_padded
from tdtrain.parallel import Slab, check_splittable, split_model
from tdtrain.parallel.collectives import DryGroup


class Cumulative(nn.Module):
    """A user's plain mixer, which minds the order of a row and must get no padding."""

    def __init__(self, d_model):
        super().__init__()
        self.map = nn.Linear(d_model, d_model)

    def forward(self, x):
        return self.map(x.cumsum(1) / x.shape[1]).tanh()


class Stripes(Composition):
    """A user's own rows: pairs of slices, along one axis after another."""

    def build_layer(self, index, step):
        axis = index % self.lattice.rank
        return [self.sweep_groups(self.new_mixer(), lambda coords: (coords[:, axis] + index) // 2)]


def drawn_options(draw, rank, time):
    composition = draw.choice(["axial", "axial", "flatten", "kernel", "window", Stripes])
    options = {"composition": composition, "n_layers": draw.randint(2, 4), "mixer": "attention"}
    if composition == "window":
        options |= {"window": draw.randint(2, 3), "scan": draw.choice(["raster", "hilbert", "cyclic"])}
    if composition in ("axial", "window") or draw.random() < 0.2:
        options["mixer"] = draw.choice([*MIXERS, "attention", Cumulative])
    if composition == "kernel":
        options |= {"kernel": draw.choice(["pooled", "per_line"]), "gate": draw.choice(["softmax", "linear"])}
        options |= {"n_layers": 2, "n_heads": draw.choice([1, 4])}
    if composition == "flatten" and time:
        options["join_time"] = draw.random() < 0.6
    if draw.random() < 0.4:
        options |= {"patch": [draw.randint(1, 3) for _ in range(rank)], "overlap": draw.choice([0, 1, 3])}
    if draw.random() < 0.3:
        options |= {"stages": draw.choice([[1, 1], [2, 1], [1, 1, 1]]), "n_layers": None}
    return options | {
        "time_patch": draw.choice([1, 1, 2]) if time else 1,
        "mlp": draw.choice(["gelu", "swiglu"]),
        "d_condition": draw.choice([0, 0, 2]),
        "drop_path": draw.choice([0, 0, 0.5]),
        "positions": draw.choice(["factorized", "full", "sincos", "rotary", "relative", "none"]),
        "pool": draw.choice([None, None, None, "mean", "cls"]),
        "d_cell": draw.choice([0, 0, 3]),
        "causal": draw.random() < 0.7,
        "checkpoint": draw.random() < 0.3,
    }


def drawn_mask(draw, shape):
    mask = torch.rand(shape) < draw.choice([0.1, 0.5, 0.9])
    if draw.random() < 0.4:  # off-centre
        mask.movedim(draw.randrange(len(shape)), 0)[draw.randint(1, 3) :] = False
    return mask


def drawn_case(seed):
    """A number of processes, a model that they can split, its input, and the rest of its arguments."""
    draw = random.Random(seed)
    while True:
        torch.manual_seed(draw.randrange(2**32))
        count, rank, time = draw.randint(2, 4), draw.choice([1, 2, 2, 3]), draw.random() < 0.4
        shape, names = [draw.randint(1, 9 if rank < 3 else 5) for _ in range(rank)], [*"abc"[:rank]]
        valid = drawn_mask(draw, shape) if draw.random() < 0.4 else None
        periodic = [name for name in names if draw.random() < 0.3]
        options = drawn_options(draw, rank, time)
        try:
            lattice = Lattice(shape, names, valid, time, periodic)
            model = LatticeModel(lattice, 2, 3, d_model=32, strict=False, **options).double()
            check_splittable(model, count)
        except UsageError:
            continue
        for parameter in model.parameters():  # some start at 0, which would hide what follows them
            parameter.data += 0.05 * torch.randn_like(parameter)
        dims = (draw.randint(1, 3), *[draw.randint(1, 4)] * time, *shape)
        present = drawn_mask(draw, dims) if draw.random() < 0.4 else None
        x = torch.randn(*dims, 2, dtype=torch.float64)
        absent = ~lattice.mask.expand(dims) if present is None else ~(lattice.mask & present)
        more = {
            "present": present,
            "condition": x.new_empty(len(x), 2).normal_() if options["d_condition"] else None,
        }
        return count, model, x.masked_fill(absent.unsqueeze(-1), torch.nan), more, options


def largest_difference(model, x, group, given_whole=False, **more):
    """Between whole and split, in the output and in the gradients of the input and of every weight."""
    lead, count = 1 + model.lattice.time, group.size()
    slab, split = Slab(model.lattice.shape, group.rank(), count), copy.deepcopy(model)
    split_model(split, group)
    x, own_x = x.clone().requires_grad_(), slab.cut(x, lead).clone().requires_grad_()
    after = slab.edges[-1] - slab.stop
    given = zero_padded(own_x, lead + slab.axis, slab.start, after) if given_whole else own_x
    is_whole = given_whole or model.pool
    with torch.random.fork_rng():
        y = model(x, **more)
    weights = torch.randn(y.shape, dtype=y.dtype, generator=torch.Generator().manual_seed(0))
    own_y = split(given, **more)
    (y * weights).sum().backward()
    (own_y * (weights / count if is_whole else slab.cut(weights, lead))).sum().backward()

    named = [(name, p) for name, p in split.named_parameters() if model.get_parameter(name).grad is not None]
    assert not [name for name, p in named if p.grad is None], "DDP would wait for these"
    gradients = torch.cat([p.grad.flatten() for _, p in named])
    distributed.all_reduce(gradients, group=group)
    pairs = [
        (own_y, y if is_whole else slab.cut(y, lead)),
        (own_x.grad, slab.cut(x.grad, lead)),
        (gradients, torch.cat([model.get_parameter(name).grad.flatten() for name, _ in named])),
    ]
    assert all(own.shape == whole.shape for own, whole in pairs)
    worst = torch.stack([(own - whole).abs().max().nan_to_num(1) for own, whole in pairs]).max().detach()
    distributed.all_reduce(worst, distributed.ReduceOp.MAX, group)
    return worst.item()


def blob(shape):
    """A ball in one corner, of about a tenth of the cells."""
    places = torch.stack(torch.meshgrid(*(torch.linspace(0, 1, size) for size in shape), indexing="ij"))
    return (places - 0.3).square().sum(0) < 0.3**2


def share_of_memory(lattice, count, **options):
    """The fullest process's peak over one process's, times the number of processes."""
    model = LatticeModel(lattice, 1, 1, **{"d_model": 32, "checkpoint": False} | options)
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)

    def peak(index, count):
        if count > 1:
            split_model(model, DryGroup(index, count))
        with MemoryMeter() as meter:
            x = torch.ones(1, *[8] * lattice.time, *Slab(lattice.shape, index, count).own_shape, 1)
            model(x).square().sum().backward()
        return meter.peak

    whole = peak(0, 1)
    return max(peak(index, count) for index in range(count)) * count / whole
