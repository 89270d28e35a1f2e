"""LatticeModel and ViT: patches, pooling, positions, finer grids and hybrids."""

import math
import subprocess
import sys
from functools import partial

import pytest
import references
import torch
from scenes import HEADS, SHAPES, WIDTH, assert_exact, gradients, scene
from torch import nn

from tdtrain import Lattice, LatticeModel, ViT
from tdtrain.compose import COMPOSITIONS
from tdtrain.errors import UsageError
from tdtrain.mixers import GRU, MIXERS, Attention, Mamba, Rows
from tdtrain.mixers.encodings import RelativeBias, Rotary
from tdtrain.models.patches import Patches
from tdtrain.models.positions import POSITIONS, AddedPositions

each_composition = pytest.mark.parametrize("composition", COMPOSITIONS)
pytestmark = pytest.mark.filterwarnings("ignore:.*has no effect")
each_position = pytest.mark.parametrize("positions", POSITIONS)


def build(lattice, composition="axial", kind=LatticeModel, **options):
    torch.manual_seed(0)
    sizes = {"d_model": 12, "n_heads": HEADS, "n_layers": len(lattice.axis_names), "mlp_ratio": 1}
    return kind(lattice, WIDTH, 3, composition=composition, **sizes | options).double()


@pytest.mark.parametrize("pool", [None, pytest.param("mean", marks=pytest.mark.slow), "cls"])
@each_position
@each_composition
def test_whole_models_keep_the_guarantees(composition, positions, pool):
    for patch, time in [(1, pool is not None), (2, pool is None)]:
        given = scene((3, 4), time, "per_step" if time else "per_sample", batch=3, steps=2)
        present = given.present.clone()
        present[1] = False
        model = build(given.lattice, composition, positions=positions, pool=pool, patch=patch, mlp_ratio=0)
        y = model(given.x, present)
        assert y.shape == ((3, 3) if pool else (*present.shape, 3))
        assert_exact(model(given.x[2:].nan_to_num(1, 2, 3), present[2:]), y[2:])
        if not pool:
            assert (y[~(given.exists & present)] == 0).all()
        if time and not pool:
            assert_exact(model(given.x[:, :1], present[:, :1]), y[:, :1])
        for output in (y, model(given.x, torch.zeros_like(present))):
            assert all(gradient.isfinite().all() for gradient in gradients(output, model.parameters()))


@pytest.mark.parametrize("time", [False, True])
@each_position
@each_composition
@torch.no_grad()
@pytest.mark.slow
def test_a_fixed_mask_equals_the_same_mask_given_per_sample(composition, positions, time):
    given = scene((3, 4), time, "fixed", steps=2)
    options = {"positions": positions} | ({"patch": (2, 1), "pool": "mean"} if time else {})
    sparse, dense = (
        build(grid, composition, **options) for grid in (given.lattice, Lattice((3, 4), time=time))
    )
    dense.load_state_dict(sparse.state_dict())
    assert_exact(sparse(given.x), dense(given.x, given.exists))
    x = given.x.nan_to_num(1, 2, 3)
    assert_exact(dense(x), dense(x, torch.ones_like(given.exists)))


@each_position
@each_composition
@torch.no_grad()
def test_only_positions_tell_cells_apart(composition, positions):
    given = scene((3, 4))
    model = build(given.lattice, composition, positions=positions)
    for dim in (1, 2):
        moved = model(given.x.roll(1, dim)) - model(given.x).roll(1, dim)
        assert (moved.abs().max() > 1e-6) == (positions != "none")


@pytest.mark.parametrize("positions", ["rotary", "relative"])
@each_composition
@torch.no_grad()
def test_offset_positions_ignore_a_shift_and_count_gaps(composition, positions):
    given = scene((5, 4))
    model = build(given.lattice, composition, positions=positions)
    present = torch.zeros(2, 5, 4, dtype=torch.bool)
    present[:, :2, :3] = True
    y = model(given.x, present)
    assert_exact(model(given.x.roll((2, 1), (1, 2)), present.roll((2, 1), (1, 2))), y.roll((2, 1), (1, 2)))
    spread = [0, 2, 3, 1, 4]
    assert not torch.allclose(model(given.x[:, spread], present[:, spread]), y[:, spread])


@pytest.mark.parametrize("causal", [False, True])
def test_relative_bias_over_a_long_row_matches_the_full_matrix(causal):
    torch.manual_seed(0)
    mixer, encoding = Attention(4, 1).double(), RelativeBias([600], [1], 1).double()
    x, coords = torch.randn(1, 600, 4, dtype=torch.float64), torch.arange(600).view(1, -1, 1)
    y = mixer(x, Rows(causal, coords=coords, encoding=encoding))[0]
    expected = references.attention(mixer, x[0], causal, encoding.bias(coords, coords)[0])
    leaves = [*mixer.parameters(), *encoding.parameters()]
    assert_exact((y, *gradients(y, leaves)), (expected, *gradients(expected, leaves)))


@pytest.mark.parametrize("rank", SHAPES)
def test_patches_are_row_major_blocks_and_merge_back(rank):
    given = scene(SHAPES[rank], time=True, mask="per_step")
    patches = Patches(given.lattice, 2)
    assert patches.lattice.shape == tuple(math.ceil(size / 2) for size in SHAPES[rank])
    mask = patches.cell_mask(given.x, given.present)
    cut, exists = patches.split(given.x, mask)
    kept = torch.where(given.exists[..., None], given.x, 0)
    corner = (slice(None), slice(None), *[slice(2)] * rank)
    assert torch.equal(cut.flatten(2, -2)[:, :, 0], kept[corner].flatten(2))
    assert exists.sum() == given.exists.sum()
    assert torch.equal(patches.merge(cut, mask), kept)


def test_an_absent_cell_in_a_patch_differs_from_a_zero():
    model, x = build(Lattice((4,)), patch=2, pool="mean"), torch.zeros(1, 4, WIDTH, dtype=torch.float64)
    assert not torch.allclose(model(x), model(x, torch.tensor([[True, False, True, True]])))


@pytest.mark.parametrize("pool", ["mean", "cls"])
@pytest.mark.parametrize("time", [False, True])
@pytest.mark.parametrize("rank", SHAPES)
def test_a_vit_of_any_rank_sees_every_cell(rank, time, pool):
    given = scene(SHAPES[rank], time)
    x = given.x.requires_grad_()
    y = build(given.lattice, "flatten", ViT, patch=2, pool=pool, n_layers=1)(x)
    (influence,) = gradients(y, [x])
    assert y.shape == (2, 3)
    assert (influence.norm(dim=-1) > 0).all()


@pytest.mark.parametrize("mixer", MIXERS)
@each_composition
def test_a_class_token_sees_every_cell_through_any_composition_and_mixer(composition, mixer):
    given = scene((4, 4), time=True, steps=2)
    x, present = given.x.requires_grad_(), (torch.arange(4) >= 2).expand(2, 2, 4, 4)  # no cell in its column
    model = build(given.lattice, composition, ViT, mixer=mixer, patch=2, pool="cls")
    (influence,) = gradients(model(x, present), [x])
    assert torch.equal(influence.norm(dim=-1) > 1e-12, present)


@pytest.mark.parametrize("options", [{}, {"patch": 4, "pool": "cls"}], ids=str)
@each_position
@each_composition
@torch.no_grad()
@pytest.mark.slow
def test_weights_load_on_a_finer_grid(composition, positions, options):
    options = options | {"positions": positions}
    coarse = build(Lattice((2, 8)), composition, **options)
    fine = build(Lattice((5, 12)), composition, trained_shape=(2, 8), **options)
    fine.load_state_dict(coarse.state_dict())
    assert fine(scene((5, 12)).x).isfinite().all()


@each_position
@torch.no_grad()
def test_a_finer_grid_gives_nearly_the_same_field(positions):
    """Three times finer, so that every third cell has the centre of a coarse one."""

    def field(size):
        centres = (torch.arange(size, dtype=torch.float64) + 0.5) / size
        return (centres[:, None] * torch.arange(WIDTH) * 2).sin()[None]

    coarse = build(Lattice((16,)), positions=positions)
    fine = build(Lattice((48,)), positions=positions, trained_shape=(16,))
    fine.load_state_dict(coarse.state_dict())
    y = coarse(field(16))
    assert (fine(field(48))[:, 1::3] - y).norm() < 0.03 * (y - y.mean(1)).norm()


def test_offset_encodings_measure_distance_in_trained_cells():
    coords, x = torch.arange(4).view(1, 4, 1), torch.randn(1, 2, 4, 6)
    torch.testing.assert_close(
        Rotary([4], [0.5], 2).rotate(x, 2 * coords), Rotary([4], [1], 2).rotate(x, coords)
    )
    fine, coarse = RelativeBias([4], [0.5], 2), RelativeBias([4], [1], 2)
    torch.testing.assert_close(fine.bias(2 * coords, 2 * coords), coarse.bias(coords, coords))


def test_learned_tables_start_at_the_scale_of_the_inputs():
    torch.manual_seed(0)
    for kind in ("factorized", "full"):
        variance = sum(table.var() for table in AddedPositions(kind, (8, 8), 64).parameters())
        assert 0.8 < variance < 1.2


def test_a_hybrid_has_one_mixer_per_axis_in_the_order_given():
    given = scene((3, 2), True, "per_step")
    mixers = {"time": "mamba", "axis1": partial(GRU, expand=2)}
    model = build(given.lattice, mixer=mixers, order=["axis1", "time", "axis0"], positions="rotary")
    kinds = [type(module) for module in model.modules() if type(module) in MIXERS.values()]
    assert kinds == [GRU, Mamba, Attention]
    assert_exact(model(given.x[:, :2], given.present[:, :2]), model(given.x, given.present)[:, :2])


def reach(model, cell):
    x = scene(model.lattice.shape, model.lattice.time).x.requires_grad_()
    return (gradients(model(x)[0][cell], [x])[0][0].norm(dim=-1) > 1e-12).tolist()


@pytest.mark.parametrize(
    ("direction", "seen"), [("forward", [1, 1, 0]), ("backward", [0, 1, 1]), ("both", [1] * 3)]
)
def test_directions_set_the_flow(direction, seen):
    assert reach(build(Lattice((3,)), directions={"axis0": direction}), 1) == seen


class OneWay(nn.GRU):
    def __init__(self, d_model):
        super().__init__(d_model, d_model, batch_first=True)

    def forward(self, x):
        return super().forward(x)[0]


@pytest.mark.parametrize("mixer", [OneWay, lambda d_model: OneWay(d_model), lambda: OneWay(12), OneWay(12)])
def test_a_plain_one_way_mixer_is_two_way_in_space_and_causal_in_time(mixer):
    model = build(Lattice((3,), time=True), mixer=mixer, n_layers=4)
    assert reach(model, (1, 1)) == [[1] * 3, [1] * 3, [0] * 3]


def test_one_direction_for_all_axes_leaves_causal_time_alone():
    model = build(Lattice((3,), time=True), directions="backward")
    assert reach(model, (1, 1)) == [[0, 1, 1], [0, 1, 1], [0] * 3]


def test_directions_for_one_axis_leave_the_others_two_way():
    model = build(Lattice((3, 3)), mixer=OneWay, directions={"axis0": "forward"}, n_layers=4)
    assert reach(model, (1, 1)) == [[1] * 3, [1] * 3, [0] * 3]


def test_a_mixers_own_number_of_heads_is_kept():
    model = build(Lattice((3,)), mixer=partial(Attention, n_heads=3), positions="relative")
    assert [module.n_heads for module in model.modules() if isinstance(module, Attention)] == [3]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"composition": "axail"}, "Did you mean 'axial'"),
        ({"mixer": "lsmt"}, "Unknown mixer"),
        ({"mixer": 3}, "needs a mixer"),
        ({"mixer": {"row": "lstm"}}, "Unknown axis 'row'"),
        ({"mixer": {"axis0": "lstm"}, "composition": "flatten"}, "one mixer for all axes"),
        ({"mixer": "lstm", "positions": "rotary"}, "inside attention"),
        ({"positions": "learned"}, "Unknown positions"),
        ({"positions": "rotary", "composition": "flatten", "n_heads": 6}, "heads at least 4 wide"),
        ({"positions": "sincos", "d_model": 2}, "d_model"),
        ({"pool": "max"}, "Unknown pool"),
        ({"patch": (2,)}, "one size for each axis"),
        ({"patch": 0}, "patch"),
        ({"n_heads": 5}, "multiple of n_heads"),
        ({"order": "axis0"}, "list of axis names"),
        ({"trained_shape": (3,)}, "trained_shape"),
        ({"trained_shape": (3, 1)}, "axis of length 1"),
        ({"composition": "kernel", "gate": "relu"}, "Unknown gate"),
    ],
    ids=str,
)
def test_a_bad_model_is_refused_with_the_reason(options, message):
    with pytest.raises(UsageError, match=message):
        build(Lattice((3, 4)), **options)(scene((3, 4)).x)


@pytest.mark.parametrize("mixer", MIXERS)
@each_composition
@pytest.mark.slow
def test_bf16_autocast_is_finite_and_close(composition, mixer):
    given = scene((3, 4), True, "per_step")
    positions = "relative" if mixer == "attention" else "sincos"
    model = build(given.lattice, composition, mixer=mixer, positions=positions).float()
    inputs = given.x.float(), given.present
    with torch.autocast("cpu", torch.bfloat16):
        y = model(*inputs)
    assert (y - model(*inputs)).norm() < 0.05 * y.norm()
    assert all(gradient.isfinite().all() for gradient in gradients(y, model.parameters()))


@pytest.mark.slow
def test_an_exported_kernel_takes_any_batch_size():
    given = scene((3, 2), mask="fixed", batch=5)
    model = build(given.lattice, "kernel", n_layers=1, mlp_ratio=0).eval()
    program = torch.export.export(model, (given.x[:2],), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}])
    assert_exact(program.module()(given.x), model(given.x))


def test_the_models_import_torch_alone():
    program = """
import sys
import torch
before = set(sys.modules)
from tdtrain import AxialKernel, AxialScan, Flatten, Lattice, LatticeModel, ScanPlan, ViT
ViT(Lattice((4, 4)), 1, 2)(torch.zeros(1, 4, 4, 1))
print(*{name.split(".")[0] for name in set(sys.modules) - before} - sys.stdlib_module_names - {"torch"})
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == ["tdtrain"]


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"n_layers": 10**6}, "n_layers"),
        ({"d_model": 10**12}, "d_model"),
        ({"mlp_ratio": math.inf}, "mlp_ratio"),
        ({"mixer": partial(Mamba, d_state=10**12)}, "d_state"),
        ({"mixer": partial(Mamba, d_conv=10**12)}, "d_conv"),
        ({"mixer": partial(GRU, expand=1e12)}, "expand"),
        ({"mixer": partial(MIXERS["s4d"], d_state=10**12)}, "d_state"),
        ({"mixer": partial(MIXERS["conv"], levels=64)}, "levels"),
        ({"mixer": partial(MIXERS["conv"], kernel_size=10**12)}, "kernel_size"),
    ],
)
def test_an_absurd_size_is_refused_with_its_limit(options, name):
    with pytest.raises(UsageError, match=rf"{name} may be at most [\d,]+, not"):
        build(Lattice((3, 4)), **options)
