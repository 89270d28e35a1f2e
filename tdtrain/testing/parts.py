"""Checks of mixers and compositions, built the way that `LatticeModel` builds them."""

import copy
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from typing import Any, TypeVar

import torch
from torch import nn
from torch.nn import functional as F

from tdtrain.compose import Composition
from tdtrain.data.calling import stand_in_inputs
from tdtrain.lattice.geometry import Lattice
from tdtrain.mixers import Mixer, Rows
from tdtrain.models.choices import MixerChoice, mixer_factories
from tdtrain.models.lattice_model import LatticeModel
from tdtrain.testing import guarantees
from tdtrain.testing.guarantees import Case
from tdtrain.testing.report import Problem, require_same, run_checks, seen_in

Build = Callable[..., LatticeModel]
AnyModule = TypeVar("AnyModule", bound=nn.Module)
BATCH, STEPS, N_HEADS = 3, 3, 2
TRAINING_STEPS = 150  # the built-in parts need at most about 40


def check_mixer(factory: MixerChoice, *, causal: bool = True, d_model: int = 16) -> None:
    """Check a mixer along axes and over flattened cells, with and without time and masks.

    `factory` is what `LatticeModel` takes as its mixer; if it has no arguments, `d_model` is its width.
    `causal=False` is for a mixer that is two-way on purpose, and so is not for a causal time axis.
    """
    build = partial(_model, mixer=factory, causal=causal, d_model=d_model)
    # With no residual to carry the input round the mixer, a fault in it is in plain view.
    bare = [partial(build, composition=name, residual=False) for name in ("axial", "flatten")]
    checks = _checks(bare, causal)
    stack_masks = checks["masks"]

    def masks() -> None:
        source = mixer_factories(copy.deepcopy(factory), Lattice([1]), d_model, N_HEADS)
        _padding(_shaken(source if isinstance(source, nn.Module) else source()), d_model, causal)
        stack_masks()

    checks |= {"masks": masks, "trainability": partial(_trainability, partial(build, composition="axial"))}
    run_checks(f"The mixer {_name(factory)}", checks)


def check_composition(
    cls: str | type[Composition],
    mixer: MixerChoice | Mapping[str, MixerChoice] = "attention",
    *,
    causal: bool = True,
    d_model: int = 16,
    **options: Any,
) -> None:
    """Check a composition on ranks 1 to 3, with and without time and masks. `options` go to it."""
    build = partial(_model, composition=cls, mixer=mixer, causal=causal, d_model=d_model, **options)
    checks = _checks([build], causal) | {"trainability": partial(_trainability, build)}
    run_checks(f"The composition {_name(cls)}", checks)


def _model(lattice: Lattice, **options: Any) -> LatticeModel:
    settings: dict[str, Any] = {
        "n_layers": max(len(lattice.axis_names), 2),
        "n_heads": N_HEADS,
        "mlp_ratio": 0,
    } | options
    if settings.get("stages"):
        del settings["n_layers"]
    # It may be a built module, and the checks change weights.
    settings["mixer"] = copy.deepcopy(settings["mixer"])
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(n_heads|mixer|scan) has no effect")  # the checks chose them
        return LatticeModel(lattice, 1, 1, **settings)


def _checks(builds: Sequence[Build], causal: bool) -> dict[str, Callable[[], None]]:
    # Built inside the first check, which reports a failure to build.
    cases = cache(lambda: list(_cases(builds)))

    def on_every_case(guarantee: Callable[[Case], None]) -> None:
        for case in cases():
            with seen_in(str(case)):
                guarantee(case)

    named = {
        "shapes": guarantees.shapes,
        "masks": guarantees.masks,
        "causality": guarantees.causality,
        "batch independence": guarantees.batch_independence,
        "gradients": guarantees.gradients,
    }
    return {
        name: partial(on_every_case, check) for name, check in named.items() if causal or name != "causality"
    }


def _cases(builds: Sequence[Build]) -> Iterator[Case]:
    holes = torch.tensor([[1, 1, 1, 1], [0, 1, 0, 0], [1, 0, 1, 0]], dtype=torch.bool)
    for lattice, per_sample in [
        (Lattice([5], time=True), False),
        (Lattice([3, 4], valid=holes), False),
        (Lattice([3, 4], valid=holes, time=True, periodic=["axis1"]), True),
        (Lattice([2, 3, 2]), True),
    ]:
        dims = (BATCH, *[STEPS] * lattice.time, *lattice.shape)
        present = None
        if per_sample:
            present = torch.rand(dims) < 0.6
            # A full sample, so that the others are padded, and an empty one.
            present[0], present[-1] = (True, False)
            present[0].view(-1)[1] = False
        for build in builds:
            stack = _shaken(build(lattice).stack)
            condition = torch.randn(BATCH, stack.d_condition) if stack.d_condition else None
            yield Case(stack, torch.randn(*dims, stack.d_model), present, condition)


@torch.no_grad()
def _shaken(module: AnyModule) -> AnyModule:
    """Disturb the weights, since a layer that starts at 0 hides every fault behind it."""
    for parameter in module.parameters():
        if parameter.requires_grad:
            parameter.add_(0.05 * torch.randn_like(parameter))
    return module


@torch.no_grad()
def _padding(mixer: nn.Module, d_model: int, causal: bool) -> None:
    if not isinstance(mixer, Mixer):  # a plain module is never given padding
        return
    x, mask = torch.randn(2, 4, d_model), (torch.arange(7) < 4).repeat(2, 1)
    for one_way in (False, True) if causal else (False,):
        require_same(
            mixer.eval()(F.pad(x, (0, 0, 0, 3)), Rows(one_way, mask))[:, :4],
            mixer(x, Rows(one_way)),
            "padding at the end of a row changes its output: leave out the places where rows.mask is false",
        )


def _trainability(build: Build) -> None:
    """Every cell must report a value that only the two corner cells are given."""
    model = build(Lattice([2, 2]), n_layers=4)
    values = torch.linspace(-1, 1, 6).view(-1, 1, 1, 1)
    x = values * torch.eye(2).unsqueeze(-1)
    without_mixing = values.square().mean() / 2
    optimiser = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], lr=0.005)
    for _ in range(TRAINING_STEPS):
        loss = (model(x, **stand_in_inputs(model, len(x))) - values).square().mean()
        if loss < 0.6 * without_mixing:
            return
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
    raise Problem(
        f"in {TRAINING_STEPS} steps it does not learn to carry a value from one cell to the next: "
        f"its error is {loss:.2g}, and a model that mixes nothing reaches {without_mixing:.2g}"
    )


def _name(part: object) -> str:
    if isinstance(part, partial):
        return _name(part.func)
    return part if isinstance(part, str) else getattr(part, "__name__", type(part).__name__)
