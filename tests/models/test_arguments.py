"""Every argument of every model and mixer is obeyed, or else is refused or named as having no effect."""

import inspect
import warnings
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tdtrain import FNO, AxialKernel, Flatten, Lattice, LatticeModel, UNet, UsageError, ViT, Window
from tdtrain.compose import Composition
from tdtrain.mixers import MIXERS

LATTICES = {"space": Lattice((4, 5), ("x", "y")), "time": Lattice((4, 5), ("x", "y"), time=True)}
MODELS = {
    "flatten": partial(LatticeModel, composition="flatten"),
    "axial": LatticeModel,
    "kernel": partial(LatticeModel, composition="kernel"),
    "window": partial(LatticeModel, composition="window"),
    "vit": partial(ViT, patch=2),
}
OTHER = {
    "d_model": [32],
    "n_layers": [4],
    "n_heads": [2],
    "mlp_ratio": [0, 1.5],
    "dropout": [0.5],
    "positions": ["sincos", "rotary", "relative", "none"],
    "position_scale": [0, 0.5],
    "causal": [False],
    "patch": [3, [1, 3]],
    "overlap": [1],
    "d_cell": [2],
    "pool": ["cls"],
    "order": [["y", "x"]],
    "directions": ["forward", "backward", "alternate", {"y": "backward"}, {"time": "both"}],
    "norm": [False, "rms"],
    "norm_eps": [0.1],
    "residual": [False],
    "mlp": ["swiglu"],
    "drop_path": [0.5],
    "d_condition": [2],
    "time_patch": [2],
    "stages": [[2, 1], [1, 1]],
}
OWN = {
    "flatten": {"join_time": [False], "scan": ["cyclic", "snake", "hilbert"]},
    "window": {"join_time": [False], "scan": ["cyclic", "snake", "hilbert"], "window": [2, [4, 2]]},
    "kernel": {"kernel": ["per_line"], "gate": ["linear"], "qk_norm": [True], "identity": [False]},
}
SHOWN_ELSEWHERE = {"trained_shape", "other_shape", "regrid", "chunk", "checkpoint", "encoding", "strict"}
SHOWN_ELSEWHERE |= {"comes_back"}
NO_OPTIONS = {"lattice", "d_input", "d_output", "composition", "mixer", "plan", "options"}


def outcome(kind, lattice, **options):
    """The output of a seeded model, or what it said against its arguments."""
    torch.manual_seed(0)
    x = torch.randn(1, *[2] * lattice.time, *lattice.shape, 1)
    try:
        with warnings.catch_warnings(action="error"), torch.no_grad():
            return kind(lattice, 1, 1, **options)(x).tolist()
    except (UsageError, UserWarning) as error:
        return str(error)


def test_the_table_has_every_argument():
    kinds = (LatticeModel, Composition, Flatten, AxialKernel, Window)
    arguments = {name for kind in kinds for name in inspect.signature(kind).parameters}
    assert arguments == {*OTHER, *OWN["window"], *OWN["kernel"], *SHOWN_ELSEWHERE, *NO_OPTIONS}


@pytest.mark.parametrize("lattice", LATTICES)
@pytest.mark.parametrize(
    "mixer", ["attention", *(pytest.param(name, marks=pytest.mark.slow) for name in list(MIXERS)[1:])]
)
@pytest.mark.parametrize("model", MODELS)
def test_another_value_changes_the_output_or_is_objected_to(model, mixer, lattice):
    given = partial(outcome, MODELS[model], LATTICES[lattice], mixer=mixer, d_model=24, n_layers=3)
    usual = given()
    if model == "kernel" and lattice == "space" and mixer != "attention":
        assert "mixer has no effect" in usual
        return
    assert not isinstance(usual, str)
    ignored = [
        (key, value)
        for key, values in (OTHER | OWN.get(model, {})).items()
        for value in values
        if given(**{key: value}) == usual
    ]
    assert not ignored


@pytest.mark.parametrize(
    ("name", "key"),
    [(name, key) for name, kind in MIXERS.items() for key in list(inspect.signature(kind).parameters)[1:]],
)
def test_each_argument_of_a_mixer_is_obeyed_and_must_be_a_number(name, key):
    def with_value(**value):
        return outcome(LatticeModel, LATTICES["space"], mixer=partial(MIXERS[name], **value), d_model=8)

    default = inspect.signature(MIXERS[name]).parameters[key].default
    other = with_value(**{key: 1 if default == 2 else 2})
    assert not isinstance(other, str) and other != with_value()
    for value in (True, "2", None, 0, -1, float("nan")):
        assert key in with_value(**{key: value})


@pytest.mark.parametrize(
    ("kind", "key"),
    [(FNO, key) for key in ("d_model", "n_layers", "modes", "mlp_ratio")]
    + [(UNet, key) for key in ("d_model", "levels", "growth")],
)
def test_each_argument_of_a_rival_is_obeyed_and_must_be_a_number(kind, key):
    other = outcome(kind, LATTICES["space"], **{key: 1})
    assert not isinstance(other, str) and other != outcome(kind, LATTICES["space"])
    for value in (True, "2", None, -1, float("nan")):
        assert key in outcome(kind, LATTICES["space"], **{key: value})


@pytest.mark.parametrize("value", ["batch", "false", 2, 1.0, [True]], ids=str)
@pytest.mark.parametrize(
    "key", ["norm", "residual", "causal", "checkpoint", "join_time", "qk_norm", "identity"]
)
def test_a_value_that_is_only_truthy_is_refused(key, value):
    with pytest.raises(UsageError, match=key):
        MODELS["flatten" if key == "join_time" else "kernel"](LATTICES["time"], 1, 1, **{key: value})


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"composition": "flatten", "directions": "forward"}, "directions.*mixes both ways"),
        ({"composition": "kernel", "order": ["y", "x"]}, "order.*axial"),
        ({"directions": {"time": "both"}}, "time is causal"),
        ({"directions": {"y": "forward"}, "order": ["x", "time"]}, "no layer sweeps y"),
        ({"directions": "forward", "pool": "cls"}, "class token"),
        ({"directions": "forward", "overlap": 1}, "both sides along x"),
        ({"directions": "backward", "d_cell": 2}, "both sides along x"),
        ({"directions": "forward", "patch": [1, 2]}, "both sides along y"),
        ({"composition": "kernel", "mixer": {"x": "gru", "time": "conv"}}, "no layer runs a mixer along x"),
        ({"positions": "rotary", "position_scale": 0.5}, "position_scale"),
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:Axis")
def test_what_cannot_be_obeyed_is_refused_unless_strict_is_off(options, reason):
    with pytest.raises(UsageError, match=reason):
        LatticeModel(LATTICES["time"], 1, 1, **options)
    assert len(LatticeModel(LATTICES["time"], 1, 1, strict=False, **options).unmet) == 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("norm", [True, "layer", "rms", False])
@torch.no_grad()
def test_each_norm_is_the_one_that_it_names(norm, dtype):
    model = LatticeModel(Lattice((5,)), 1, 1, d_model=8, n_layers=1, norm=norm, norm_eps=0.1).to(dtype)
    x = h = torch.randn(2, 5, 8, dtype=dtype) + 1
    attention, mlp = (branch.op for branch in model.stack.branches)
    for op in (attention.mixer, lambda h: mlp.down(F.gelu(mlp.up(h)))):
        centred = h if norm == "rms" else h - h.mean(-1, keepdim=True)
        h = h + op(centred / (centred.square().mean(-1, keepdim=True) + 0.1).sqrt() if norm else h)
    torch.testing.assert_close(model.stack(x), h)
    assert type(model.norm) is (nn.RMSNorm if norm == "rms" else nn.LayerNorm)


@pytest.mark.parametrize(
    "build",
    [
        *(partial(LatticeModel, mixer=name) for name in MIXERS),
        *(partial(LatticeModel, positions=name) for name in ("full", "sincos", "rotary", "relative")),
        partial(MODELS["kernel"], overlap=1, d_cell=2),
        partial(MODELS["vit"], pool="cls"),
        FNO,
        UNet,
    ],
)
def test_a_model_follows_a_default_dtype_of_float64(build):
    x, present = torch.randn(2, 4, 5, 1, dtype=torch.float64), torch.rand(2, 4, 5) < 0.7
    converted = build(LATTICES["space"], 1, 1, d_model=16).double()
    expected = converted(x, present)
    torch.set_default_dtype(torch.float64)
    try:
        model = build(LATTICES["space"], 1, 1, d_model=16)
        model.load_state_dict(converted.state_dict())
        y = model(x, present)
        y.sum().backward()
    finally:
        torch.set_default_dtype(torch.float32)
    assert y.dtype == torch.float64
    torch.testing.assert_close(y, expected, atol=1e-6, rtol=0)
