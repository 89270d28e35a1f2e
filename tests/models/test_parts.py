"""Hybrids, MLPs, stochastic depth, conditioning, stages and tubelets, against loops over cells."""

import itertools
import math
from functools import partial

import hypothesis
import pytest
import references
import torch
from hypothesis import strategies as st
from scenes import SETTINGS, WIDTH, assert_exact, gradients, scene, shaken
from torch import nn
from torch.nn import functional as F

from tdtrain import Lattice, LatticeModel, UsageError
from tdtrain.compose import COMPOSITIONS
from tdtrain.compose.blocks import ResidualBlock
from tdtrain.mixers import GRU, Attention, Mamba
from tdtrain.testing import check_composition

MASKS = [(False, "dense"), (True, "fixed"), (False, "per_sample"), (True, "per_step")]
pytestmark = pytest.mark.filterwarnings("ignore:.*has no effect")


def build(lattice, composition="axial", mixer="attention", **options):
    torch.manual_seed(0)
    sizes = {"d_model": WIDTH, "n_heads": 2, "positions": "none"}
    return shaken(LatticeModel(lattice, WIDTH, 3, composition, mixer, **sizes | options).double())


def only_where(exists, h):
    return torch.where(exists[..., None], h, 0)


def naive_block(block, h, exists, causal, condition=None):
    """Of an axial model."""
    shift = scale = gate = 0
    if condition is not None:
        shift, scale, gate = block.modulation(condition).view(len(h), *[1] * (h.ndim - 2), -1).chunk(3, -1)
    x, op = block.norm(h) * (1 + scale) + shift, block.op
    if hasattr(op, "mixer"):
        (axis,) = op.grouping.axes
        update = references.sweep(op.mixer, x, exists, 1 + axis, causal and axis == 0)
    elif op.up.out_features == op.down.in_features:
        update = op.down(F.gelu(op.up(x)))
    else:
        first, second = op.up(x).chunk(2, -1)
        update = op.down(first * first.sigmoid() * second)
    return only_where(exists, h + (1 + gate) * update)


def boxes(exists, lead, factors):
    """Each present cell, the coarse cell that holds it, and its place in that one."""
    for cell in map(tuple, exists.nonzero().tolist()):
        box, place = zip(*map(divmod, cell[lead:], factors), strict=True)
        yield cell, (*cell[:lead], *box), [*itertools.product(*map(range, factors))].index(place)


def naive_stack(stack, h, exists, condition=None):
    """The output, and where that is present."""
    lead, above = 1 + stack.lattice.time, []
    if condition is not None:
        condition = F.silu(
            references.normed(stack.conditioning.second(F.silu(stack.conditioning.first(condition))))
        )
    for part in stack.branches:
        if isinstance(part, ResidualBlock):
            h = naive_block(part, h, exists, stack.causal and stack.lattice.time, condition)
        elif hasattr(part, "join"):
            factors = [min(length, 2) for length in exists.shape[lead:]]
            above.append((h, exists, factors))
            dims = *exists.shape[:lead], *(math.ceil(length / 2) for length in exists.shape[lead:])
            cells, coarse = h.new_zeros(*dims, math.prod(factors), WIDTH), exists.new_zeros(dims)
            for cell, box, place in boxes(exists, lead, factors):
                cells[box][place], coarse[box] = part.norm(h[cell]), True
            h, exists = only_where(coarse, part.join(cells.flatten(-2))), coarse
        else:
            parts = part.split(part.norm(h)).unflatten(-1, (-1, WIDTH))
            skip, exists, factors = above.pop()
            h = skip.clone()
            for cell, box, place in boxes(exists, lead, factors):
                h[cell] += parts[box][place]
    return h, exists


def naive_model(model, given, condition=None):
    h = only_where(
        given.exists, only_where(given.exists, given.x) @ model.embed.weight.T + model.embed.cell_bias
    )
    h, exists = naive_stack(model.stack, h, given.exists, condition)
    h = model.norm(h)
    if model.pool:
        return model.head(torch.stack([cells[kept].mean(0) for cells, kept in zip(h, exists, strict=True)]))
    return only_where(exists, model.head(h))


@pytest.mark.parametrize(
    "options",
    [
        {"norm": "rms", "mlp": "swiglu", "n_layers": 3},
        {"d_condition": 3, "n_layers": 3},
        {"stages": [1, 1, 2]},
        {"stages": [2, 1], "pool": "mean"},
        {"stages": [2, 1], "d_condition": 3, "mixer": ["gru", "attention"], "checkpoint": True},
    ],
    ids=str,
)
def test_outputs_and_gradients_agree_with_a_naive_loop(options):
    for (time, mask), shape in zip(MASKS, [(5, 3), (3, 4), (3, 1, 5), (2, 3)], strict=True):
        given = scene(shape, time, mask, steps=2)
        model = build(given.lattice, **options)
        condition = torch.randn(2, 3, dtype=torch.float64) if "d_condition" in options else None
        outputs = model(given.x, given.present, condition), naive_model(model, given, condition)
        assert_exact(*((y, gradients(y, model.parameters())) for y in outputs))


@hypothesis.settings(max_examples=25, derandomize=True, deadline=None, database=None)
@hypothesis.given(st.data())
def test_any_mixture_of_parts_keeps_the_guarantees(data):
    def one_of(*values):
        return data.draw(st.sampled_from(values))

    time, mask = one_of(*SETTINGS)
    given = scene(one_of((5,), (3, 6), (2, 3, 3)), time, mask, batch=3, steps=5, rings=one_of((), (0,)))
    composition = one_of(*COMPOSITIONS)
    options = one_of({"n_layers": 4}, {"stages": [3, 1]}, {"stages": [2, 1, 1]}) | {
        "mixer": one_of("attention", ["conv", "attention"])
        if time or composition != "kernel"
        else "attention",
        "time_patch": one_of(1, 2, 3) if time else 1,
        "positions": one_of("factorized", "relative"),
        "d_condition": one_of(0, 2),
        "pool": one_of(None, None, "mean"),
        "mlp": one_of("gelu", "swiglu"),
        **one_of({}, {}, {"patch": 2}, {"overlap": 1}, {"d_cell": 2}),
        **({"window": 2} if composition == "window" else {}),
    }
    model, condition = build(given.lattice, composition, **options), torch.randn(3, 2, dtype=torch.float64)

    def run(x, part=(slice(None),), index=lambda present: present):
        present = None if given.present is None else index(given.present[part])
        return model(x[part], present, condition[part[0]] if options["d_condition"] else None)

    y, clean = run(given.x), run(given.x.nan_to_num(1, 2, 3), index=model.mask_indexer(bucketed=True))
    assert_exact(*((output, gradients(output, model.parameters())) for output in (y, clean)))
    with torch.no_grad():
        assert_exact(run(given.x, (slice(1, 2),)), y[1:2])
        if not options["pool"]:
            assert not y[~given.exists].any()
        for steps in (1, 2, 4) if time and not options["pool"] else ():
            assert_exact(run(given.x, (slice(None), slice(steps))), y[:, :steps])


@pytest.mark.parametrize("composition", COMPOSITIONS)
def test_a_batch_with_no_cell_gives_every_weight_a_gradient(composition):
    given = scene((3, 6), True)
    model = build(given.lattice, composition, stages=[3, 1], d_condition=1, time_patch=2, drop_path=0.5)
    y = model(given.x, torch.zeros_like(given.exists), torch.ones(2))
    assert not y.any()
    assert not any(gradient.any() for gradient in gradients(y, model.parameters()))


@pytest.mark.slow
def test_the_conformance_checks_take_the_new_options():
    check_composition("window", "gru", window=2, stages=[2, 1], d_condition=2, drop_path=0.2)


def test_a_list_of_mixers_is_by_layer_and_repeats():
    def mixers(composition, mixer, time=False):
        model = build(Lattice((3, 4), time=time), composition, mixer, n_layers=5)
        return [block.op for block in model.stack.branches if hasattr(block.op, "mixer")]

    for composition in COMPOSITIONS:
        sweeps = mixers(composition, ("mamba", partial(GRU, expand=2), "attention"), time=True)
        assert [type(sweep.mixer) for sweep in sweeps] == [Mamba, GRU, Attention, Mamba, GRU]
    sweeps = mixers("axial", [lambda d_model: nn.Linear(d_model, d_model), "attention"])
    assert [sweep.facts.causal for sweep in sweeps] == [True, False, True, False, True]
    assert [bool(sweep.grouping.flipped) for sweep in sweeps] == [False, False, True, False, False]


def test_swiglu_has_as_many_weights_as_the_usual_mlp():
    sizes = [
        sum(weight.numel() for weight in build(Lattice([2]), d_model=48, mlp=mlp).parameters())
        for mlp in ("gelu", "swiglu")
    ]
    assert sizes[1] == pytest.approx(sizes[0], rel=0.01)


@pytest.mark.parametrize(("time", "mask"), MASKS)
def test_stochastic_depth_drops_whole_samples_ever_more_often_and_keeps_the_mean(time, mask):
    class One(nn.Module):
        def forward(self, x):
            return torch.ones_like(x)

    given = scene((4,), time, mask, batch=2000, steps=2)
    stack = build(given.lattice, "flatten", One, n_layers=2, mlp_ratio=0, drop_path=0.5).stack
    x = torch.zeros_like(given.x)
    y = stack(x, given.present)[..., 0]
    added = y.flatten(1).amax(1)
    assert_exact(y, given.exists * added.view(-1, *[1] * (y.ndim - 1)))
    values, counts = added[given.exists.flatten(1).any(1)].unique(return_counts=True)
    assert values.tolist() == pytest.approx([0, 1 / 0.75, 1 / 0.5, 1 / 0.75 + 1 / 0.5])
    assert (counts / counts.sum()).tolist() == pytest.approx([1 / 8, 3 / 8, 1 / 8, 3 / 8], abs=0.04)
    assert_exact(stack.eval()(x, given.present)[..., 0], 2 * given.exists.double())


def test_a_recomputed_block_drops_the_same_samples():
    given, results = scene((3, 4), batch=8), []
    for checkpoint in (False, True):
        model = build(given.lattice, drop_path=0.5, checkpoint=checkpoint)
        results.append(gradients(model(given.x), model.parameters()))
    assert_exact(*results)


def test_a_fresh_model_heeds_its_condition_in_every_block():
    given = scene((3, 4))
    model = LatticeModel(given.lattice, WIDTH, 1, d_model=8, d_condition=2).double()
    y = model(given.x[:1].expand(2, -1, -1, -1), condition=torch.eye(2))
    assert not torch.allclose(y[0], y[1], atol=1e-4)
    modulations = [block.modulation.weight for block in model.stack.branches]
    assert all(gradient.any() for gradient in gradients(y, modulations))


@pytest.mark.parametrize(
    ("d_condition", "condition"),
    [(2, None), (2, torch.ones(3, 2)), (2, torch.ones(2)), (2, torch.ones(2, 1, 2)), (0, torch.ones(2, 2))],
)
def test_a_condition_that_is_missing_or_does_not_fit_is_refused(d_condition, condition):
    given = scene((3,))
    with pytest.raises(UsageError, match="d_condition"):
        build(given.lattice, d_condition=d_condition)(given.x, condition=condition)


def embedded_steps(model, given, starts):
    """For each start, the embedding of the steps from it on, and whether a cell is present in any."""
    size, n_steps = model.tubelets.size, given.x.shape[1]
    x, weights, tokens, kept = only_where(given.exists, given.x), model.embed.weight.split(WIDTH, 1), [], []
    for start in starts:
        steps = [(place, start + place) for place in range(size) if 0 <= start + place < n_steps]
        parts = [
            only_where(given.exists[:, step], x[:, step] @ weights[i].T + model.embed.cell_bias[i] / size)
            for i, step in steps
        ]
        tokens.append(sum(parts))
        kept.append(given.exists[:, [step for _, step in steps]].any(1))
    return torch.stack(tokens, 1), torch.stack(kept, 1)


@pytest.mark.parametrize("mask", ["dense", "fixed", "per_step"])
@pytest.mark.parametrize(("causal", "pool"), [(True, None), (False, None), (True, "mean")])
@torch.no_grad()
def test_tubelets_agree_with_a_naive_loop(causal, pool, mask):
    given = scene((2, 3), True, mask, steps=5)
    model = build(given.lattice, time_patch=3, n_layers=3, causal=causal, pool=pool)
    lag = 2 if causal and not pool else 0
    h, exists = naive_stack(model.stack, *embedded_steps(model, given, [-lag, 3 - lag]))
    h = model.norm(h)
    if pool:
        expected = model.head(torch.stack([h[i][exists[i]].mean(0) for i in range(2)]))
    else:
        parts = only_where(exists, model.to_steps(h)).split(WIDTH, -1)
        h = torch.stack([parts[step % 3][:, step // 3] for step in range(5)], 1)
        h = F.gelu(h + embedded_steps(model, given, range(-2, 3))[0]) if causal else h
        expected = only_where(given.exists, model.head(h))
    assert_exact(model(given.x, given.present), expected)


def test_under_causal_tubelets_a_step_reads_every_step_up_to_its_own():
    given = scene((2,), True, steps=7)
    model, x = build(given.lattice, "flatten", time_patch=3), given.x.requires_grad_()
    reads = [torch.autograd.grad(model(x)[:, step].sum(), x)[0].any((0, 2, 3)) for step in range(7)]
    assert torch.equal(torch.stack(reads), torch.ones(7, 7, dtype=torch.bool).tril())


@pytest.mark.parametrize("options", [{"pool": "mean", "stages": [2, 1]}, {"pool": "cls", "time_patch": 2}])
def test_the_features_are_what_the_head_gets(options):
    given = scene((3, 4), True, "per_step")
    model = build(given.lattice, **options)
    assert_exact(model.head(model.features(given.x, given.present)), model(given.x, given.present))


@pytest.mark.parametrize("composition", COMPOSITIONS)
def test_weights_with_stages_run_on_a_larger_lattice(composition):
    options = {"stages": [2, 1], "positions": "factorized", "other_shape": "larger"}
    trained = build(Lattice((10, 12)), composition, **options)
    large = build(Lattice((13, 20)), composition, trained_shape=(10, 12), **options)
    large.load_state_dict(trained.state_dict())
    given = scene((13, 20))
    present = F.pad(torch.ones(2, 10, 12, dtype=torch.bool), (0, 8, 0, 3))
    assert_exact(large(given.x, present)[:, :10, :12], trained(given.x[:, :10, :12]))


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"stages": []}, "stages is a list"),
        ({"stages": 2}, "stages is a list"),
        ({"stages": [2, 0]}, "each of stages"),
        ({"stages": [2, 2], "n_layers": 3}, "n_layers cannot be obeyed"),
        ({"stages": [2, 2], "pool": "cls"}, "merge the class token"),
        ({"stages": [2, 2], "directions": "forward"}, "both sides"),
        ({"time_patch": 2}, "has no time"),
        ({"time_patch": 0}, "time_patch"),
        ({"mlp": "relu"}, "Unknown mlp"),
        ({"mlp": "swiglu", "mlp_ratio": 0}, "mlp cannot be obeyed"),
        ({"drop_path": 1}, "drop_path"),
        ({"drop_path": 0.1, "residual": False}, "drop_path"),
        ({"d_condition": -1}, "d_condition"),
        ({"scan": "snake"}, "flatten or window, and not for axial"),
        ({"mixer": []}, "at least one"),
        ({"mixer": ["gru"] * 3, "n_layers": 2}, "3 of them for 2 layers"),
        ({"composition": "kernel", "mixer": ["gru", "conv"]}, "runs no mixer"),
        ({"composition": "flatten", "scan": "spiral"}, "Unknown scan"),
    ],
    ids=str,
)
def test_what_cannot_be_built_is_refused(options, reason):
    with pytest.raises(UsageError, match=reason):
        build(Lattice((4, 4)), **options)


@pytest.mark.slow
def test_every_part_compiles_to_one_graph():
    given, condition = scene((3, 5), True, "fixed", steps=7), torch.randn(2, 2)
    options = {"window": 2, "scan": "snake", "stages": [1, 1], "time_patch": 2, "d_condition": 2}
    model = build(given.lattice, "window", ["conv", "attention"], mlp="swiglu", drop_path=0.3, **options)
    results = []
    for forward in (model, torch.compile(model, backend="eager", fullgraph=True)):
        torch.manual_seed(0)
        y = forward(given.x, condition=condition)
        results.append((y, gradients(y, model.parameters())))
    assert_exact(*results)
