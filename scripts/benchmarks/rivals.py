"""What tdtrain is timed against: torch-dimensions at its best settings, and plain PyTorch."""

import os
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tdtrain.data import Description

CHUNKS = (8, 16, 32, 64, 128, 256)  # of Mamba2's scan; its own default is the largest


def import_peer() -> Any:
    """Needs the `bench` extra."""
    os.environ["TD_NO_AUTO_INSTALL"] = "1"
    td = import_module("torch_dimensions")
    for frozen in (td.ScanPlan, td.Lattice):  # they refuse the copy that an average of the weights makes
        frozen.__deepcopy__ = lambda self, memo: self
    return td


def peer_stacks(
    composition: str, mixer: str, shape: tuple[int, ...], valid: Tensor | None, width: int, layers: int
) -> list[nn.Module]:
    """Each setting of the peer that may be its fastest for this model."""
    td = import_peer()
    lattice = td.Lattice(shape, valid=valid)
    if composition == "kernel":
        plan = td.ScanPlan.cyclic(lattice.axis_names, layers)
        return [td.AxialKernel(None, plan, lattice, width, per_line=mixer == "per_line")]
    row = lattice.n_cells if composition == "flatten" else max(shape)
    chunked = [partial(td.Mamba2, d_state=16, mixer_kwargs={"chunk_size": n}) for n in CHUNKS if n <= row]
    kinds: list[Any] = {
        "attention": [td.Transformer],
        "mamba": [td.Mamba, *chunked],
        "s4d": [td.S4D],
        "lstm": [td.LSTM],
        "gru": [td.GRU],
        "conv": [td.TCN],
    }[mixer]
    method = td.flatten if composition == "flatten" else td.axial_scan
    return [kind(width, layers, lattice, nd_method=method) for kind in kinds]


class PlainBlock(nn.Module):
    def __init__(self, width: int, heads: int = 4) -> None:
        super().__init__()
        self.heads, self.norm = heads, nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)
        )

    def forward(self, rows: Tensor, present: Tensor | None = None) -> Tensor:
        q, k, v = self.qkv(self.norm(rows)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        keys = None if present is None else present[:, None, None]
        rows = rows + self.out(F.scaled_dot_product_attention(q, k, v, keys).transpose(1, 2).flatten(2))
        return rows + self.mlp(rows)


class PlainTransformer(nn.Module):
    """tdtrain's attention model, as a user would write it with fused attention.

    Axial masks absent keys. Flatten keeps a sample's present cells, padded to the `longest` sample.
    """

    def __init__(self, shape: tuple[int, ...], axial: bool, width: int, layers: int, heads: int = 4) -> None:
        super().__init__()
        self.longest: int | None = None
        self.axial, self.positions = axial, nn.Parameter(torch.randn(*shape, width))
        self.embed = nn.Linear(1, width)
        self.blocks = nn.ModuleList(PlainBlock(width, heads) for _ in range(layers))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 1))

    def forward(self, x: Tensor, present: Tensor | None = None) -> Tensor:
        if present is not None and not self.axial:
            return self._on_present_cells(x, present.flatten(1))
        h = self.embed(x) + self.positions
        for index, block in enumerate(self.blocks):
            if self.axial:
                axis = 1 + index % (h.ndim - 2)
                lines = h.movedim(axis, -2)
                keys = None if present is None else present.movedim(axis, -1).flatten(0, -2)
                h = block(lines.flatten(0, -3), keys).view(lines.shape).movedim(-2, axis)
            else:
                h = block(h.flatten(1, -2)).view(h.shape)
        return self.head(h)

    def _on_present_cells(self, x: Tensor, present: Tensor) -> Tensor:
        cells = (~present).byte().argsort(dim=1, stable=True)[:, : self.longest]
        h = self.embed(x.flatten(1).gather(1, cells).unsqueeze(-1)) + self.positions.flatten(0, -2)[cells]
        for block in self.blocks:
            h = block(h, present.gather(1, cells))
        y = self.head(h).squeeze(-1)
        return y.new_zeros(present.shape).scatter(1, cells, y).view_as(x)


class PeerModel(nn.Module):
    """The peer's attention stack as a whole model. It has no positions of its own, so it is given a table."""

    def __init__(self, described: Description, composition: str, width: int, layers: int, patch: int) -> None:
        super().__init__()
        td, lattice, self.pooled = import_peer(), described.lattice, described.pooled
        d_input = described.d_input * (1 + described.missing_inputs)
        if self.pooled:
            self.embed = None
            self.stack = td.ViT(width, layers, image=lattice.shape, patch=patch, in_channels=d_input)
        else:
            self.embed = nn.Linear(d_input, width)
            self.positions = nn.ParameterList(
                torch.randn(size, *[1] * (lattice.rank - axis - 1), width) / lattice.rank**0.5
                for axis, size in enumerate(lattice.shape)
            )
            valid = None if lattice.is_dense else lattice.mask
            (self.stack,) = peer_stacks(composition, "attention", lattice.shape, valid, width, layers)
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, described.d_output)
        if described.zero_head:
            nn.init.zeros_(self.head.weight)
            nn.init.zeros_(self.head.bias)

    def forward(self, x: Tensor) -> Tensor:
        h = self.norm(self.stack(self.embed(x) + sum(self.positions) if self.embed else x))
        return self.head(h.flatten(1, -2).mean(1) if self.pooled else h)
