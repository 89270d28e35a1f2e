"""Making a plain model work on slabs, from outside. Its parameters and their names stay as they are."""

from collections.abc import Iterator

from torch import nn
from torch.distributed import ProcessGroup
from torch.nn.modules.batchnorm import _BatchNorm

from tdtrain.compose.blocks import MLPS, ResidualBlock
from tdtrain.compose.kernel import LineKernels, PooledKernels
from tdtrain.compose.stack import Composition
from tdtrain.compose.stages import Merge, Spread
from tdtrain.compose.sweep import Sweep
from tdtrain.errors import UsageError
from tdtrain.lattice.geometry import Lattice
from tdtrain.lattice.slab import Slab
from tdtrain.mixers.attention import Attention
from tdtrain.models.lattice_model import LatticeModel
from tdtrain.parallel.forward import SlabForward
from tdtrain.parallel.heads import SweepByHeads, splits_by_heads
from tdtrain.parallel.kernels import SlabLineKernels, SlabPooledKernels, long_dims
from tdtrain.parallel.partition import bundles_of

KERNELS: dict[type, type] = {PooledKernels: SlabPooledKernels, LineKernels: SlabLineKernels}


def split_model(model: nn.Module, group: ProcessGroup) -> None:
    """From now on, `model(x, present)` takes this process's `Slab` of `x`, and the whole of `present`.

    It returns the same slab of the output, or with `pool` all of it. Each process's loss is its part of the
    whole, and the gradients of the weights are to be summed over the group. Given all of `x`, the model cuts
    it, and every process gets all of the output.
    """
    check_splittable(model, group.size())
    assert isinstance(model, LatticeModel)
    del model.stack.tables[:]  # those of the whole lattice
    for op in _operations(model):
        if type(op) in KERNELS:
            op.__class__ = KERNELS[type(op)]
        elif isinstance(op, Sweep) and splits_by_heads(op, group.size()):
            op.__class__ = SweepByHeads
    model.forward = SlabForward(model, group)  # type: ignore[method-assign]


def group_of(module: nn.Module) -> ProcessGroup | None:
    """The group over which a model inside `module` is split, if one is."""
    return next((forward.group for forward in _split_forwards(module)), None)


def check_splittable(model: nn.Module, count: int = 2) -> None:
    """Refuse a model that `count` processes cannot share."""
    if reason := _obstacle(model, count):
        raise UsageError(f"trainer.lattice_parallel={count} cannot split this model: {reason}")
    assert isinstance(model, LatticeModel)
    Slab(model.lattice.shape, 0, count)


def _split_forwards(module: nn.Module) -> Iterator[SlabForward]:
    forwards = (vars(part).get("forward") for part in module.modules())
    return (forward for forward in forwards if isinstance(forward, SlabForward))


def _operations(model: LatticeModel) -> list[nn.Module]:
    return [block.op for block in model.stack.branches if isinstance(block, ResidualBlock)]


def _obstacle(model: nn.Module, count: int) -> str | None:
    if not isinstance(model, LatticeModel) or type(model).forward is not LatticeModel.forward:
        return (
            f"{type(model).__name__} has a forward pass of its own. Use a composition, such as model=axial."
        )
    if model.regridding is not None:
        return "regrid interpolates along whole axes. Set model.regrid=null."
    if any(isinstance(part, _BatchNorm) for part in model.modules()):
        return "a BatchNorm would see only one slab. Use a LayerNorm."
    if any(
        getattr(type(model), name) is not getattr(LatticeModel, name) for name in ("encode", "decode")
    ) or any(
        getattr(type(model.stack), name) is not getattr(Composition, name)
        for name in ("encode", "run_packed")
    ):
        return "it runs its layers in a way of its own. A composition may write only build_layer."
    scales, scale = model.stack.scales, 0
    for branch in model.stack.branches:
        scale += isinstance(branch, Merge) - isinstance(branch, Spread)
        if isinstance(branch, ResidualBlock) and (
            reason := _obstacle_in(branch.op, scales[scale].lattice, scale, count)
        ):
            return reason
    return None


def _obstacle_in(op: nn.Module, lattice: Lattice, scale: int, count: int) -> str | None:
    if type(op) in (*KERNELS, *KERNELS.values()):
        has_another_axis = len(long_dims(lattice)) + lattice.time > 1
        return None if has_another_axis else "a kernel spans the lattice's only axis. Use model=flatten."
    if type(op) not in (Sweep, SweepByHeads) or not isinstance(op, Sweep):
        return (
            None if type(op) in MLPS.values() else f"{type(op).__name__} is no sweep, and may read any cell."
        )
    lengths = [2] * lattice.time + [*lattice.shape]
    if scale or any(bundles_of(op.grouping, lattice, axis, n).any() for axis, n in enumerate(lengths)):
        return None  # a coarse scale has few cells, and one process may take them all
    if type(op.mixer) is not Attention:
        return (
            f"{type(op.mixer).__name__} runs through all the cells in one row. "
            "Use the attention mixer, or model=axial on several axes."
        )
    if not splits_by_heads(op, count):
        return f"attention over all the cells is split by heads, so model.n_heads must be at least {count}."
    return None
