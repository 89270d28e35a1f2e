"""Sound parts pass the checks, and each broken one fails the check that it should."""

from dataclasses import replace

import pytest
import torch
from torch import nn

from tdtrain.compose import COMPOSITIONS, AxialScan, Composition
from tdtrain.data import Batch, Regression, SyntheticTask
from tdtrain.data.objectives import Tally
from tdtrain.mixers import MIXERS, Mixer, Rows
from tdtrain.testing import ConformanceError, check_composition, check_mixer, check_task


def failures(check, *arguments, **options):
    with pytest.raises(ConformanceError) as caught:
        check(*arguments, **options)
    assert all(f"{name}: {problem}" in str(caught.value) for name, problem in caught.value.failures.items())
    return caught.value.failures


def plain(mix):
    """A mixer class that applies `mix` after a linear map."""

    class Plain(nn.Linear):
        def __init__(self, d_model):
            super().__init__(d_model, d_model)

        def forward(self, x):
            return mix(super().forward(x))

    return Plain


RunningSum = plain(lambda h: h.cumsum(1))
TwoWay = plain(lambda h: h + h.mean(1, keepdim=True))


class SpareParameter(RunningSum):
    def __init__(self, d_model):
        super().__init__(d_model)
        self.spare = nn.Parameter(torch.ones(1))


class LeakBehindZeros(TwoWay):
    def __init__(self, d_model):
        super().__init__(d_model)
        nn.init.zeros_(self.weight)


class Detached(RunningSum):
    def forward(self, x):
        return super().forward(x.detach())


class BatchStatistics(RunningSum):
    def forward(self, x):
        y = super().forward(x)
        return y - y.mean(0) if self.training else y


class IgnoresPadding(Mixer):
    def __init__(self, d_model):
        super().__init__()
        self.linear = nn.Linear(d_model, d_model)

    def forward(self, x, rows=Rows()):
        h = self.linear(x)
        return h.cumsum(1) if rows.causal else h + h.mean(1, keepdim=True)


@pytest.mark.slow
@pytest.mark.parametrize("mixer", ["attention", "gru", "conv"])  # one for each way of treating padding
def test_built_in_mixers_conform(mixer):
    assert check_mixer(MIXERS[mixer]) is None


@pytest.mark.slow
@pytest.mark.parametrize("mixer", MIXERS)
@pytest.mark.parametrize("composition", COMPOSITIONS)
def test_built_in_compositions_conform(composition, mixer):
    assert check_composition(COMPOSITIONS[composition], mixer) is None


@pytest.mark.slow
def test_plain_mixers_conform():
    assert check_mixer(RunningSum) is None
    assert check_mixer(lambda: nn.Sequential(RunningSum(6), nn.Dropout(0.1)), d_model=6) is None
    assert check_mixer(TwoWay, causal=False) is None


def test_a_check_leaves_the_random_state_and_a_built_mixer_alone():
    mixer = RunningSum(16)
    weight, state = mixer.weight.clone(), torch.get_rng_state()
    with torch.no_grad():
        check_mixer(mixer)
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.equal(mixer.weight, weight)


@pytest.mark.parametrize(
    ("mixer", "check", "words"),
    [
        (plain(lambda h: h[..., :-1]), "shapes", "changed shape"),
        (plain(lambda h: (h, None)), "shapes", "tuple"),
        (plain(lambda h: h.log()), "shapes", "NaN"),
        (plain(lambda h: h.view(-1, 5, 16)), "shapes", "Seen in"),
        (IgnoresPadding, "masks", "rows.mask"),
        (TwoWay, "causality", "future leaks"),
        (LeakBehindZeros, "causality", "future leaks"),
        (plain(lambda h: h.cumsum(1) / h.shape[1]), "causality", "dropping the last step"),
        (BatchStatistics, "batch independence", "batch mates"),
        (plain(lambda h: h.cumsum(1) + len(h)), "batch independence", "alone"),
        (SpareParameter, "gradients", "spare"),
        (Detached, "gradients", "input"),
        (plain(lambda h: h.cumsum(1) + (0 * h).sqrt()), "gradients", "NaN"),
        (plain(lambda h: h), "trainability", "does not learn"),
    ],
)
def test_a_broken_mixer_fails(mixer, check, words):
    assert words in failures(check_mixer, mixer)[check]


def test_every_failure_is_listed_and_no_other():
    class TwoFaults(SpareParameter):
        def forward(self, x):
            return super().forward(x.flip(1)).flip(1)

    assert set(failures(check_mixer, TwoFaults)) == {"causality", "gradients"}


class EveryAxis(Composition):
    follows_plan = False

    def build_layer(self, index, step):
        return [self.sweep(self.new_mixer(axis), axis) for axis in self.lattice.axis_names]


class Operation(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, h, packing):
        return packing.pack(self.function(packing.unpack(h)))


def adding(function):
    class Adding(AxialScan):
        def build_layer(self, index, step):
            return [*super().build_layer(index, step), Operation(function)]

    return Adding


class MasksByProduct(AxialScan):
    def forward(self, x, present=None):
        return super().forward(x, present) + x * self.lattice.mask.unsqueeze(-1) * 0


class FillsAbsentCells(AxialScan):
    def forward(self, x, present=None):
        return super().forward(x, present) + 1


class SkipsEmptyBatches(AxialScan):
    def run_packed(self, h, packing):
        return super().run_packed(h, packing) if h.numel() else h


class MixesNothing(Composition):
    def build_layer(self, index, step):
        return [Operation(torch.tanh)]


def test_a_users_composition_conforms():
    assert check_composition(EveryAxis, "gru") is None


@pytest.mark.parametrize(
    ("composition", "check", "words"),
    [
        (adding(lambda x: x[..., :3]), "shapes", "RuntimeError"),
        (MasksByProduct, "masks", "NaN"),
        (FillsAbsentCells, "masks", "exactly 0"),
        (adding(lambda x: x.flip(1)), "causality", "future leaks"),
        (adding(lambda x: x.roll(1, 0)), "batch independence", "batch mates"),
        (SkipsEmptyBatches, "gradients", "no cell is present"),
        (MixesNothing, "trainability", "does not learn"),
    ],
)
def test_a_broken_composition_fails(composition, check, words):
    assert words in failures(check_composition, composition)[check]


class Doubling(SyntheticTask):
    def generate(self, present, rng):
        x = torch.randn(*present.shape, 1, generator=rng)
        return Batch(x, 2 * x + 100)


class Signs(Doubling):
    n_classes = 2

    def generate(self, present, rng):
        x = super().generate(present, rng).x
        return Batch(x, (x[..., 0] > 0).long())


class PooledSigns(Signs):
    def generate(self, present, rng):
        x, y, *_ = super().generate(present, rng)
        return Batch(x, y[:, 0, 0])


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"occupancy": 0.5}, {"occupancy": 0.5, "mask": "fixed"}], ids=str)
@pytest.mark.parametrize("task", [Doubling, Signs, PooledSigns])
def test_sound_tasks_conform(task, options):
    assert check_task(task(**options)) is None


def editing(edit, kind=Doubling):
    """A task whose held-out batches go through `edit`."""

    class Edited(kind):
        def batch(self, split, samples):
            return edit(super().batch(split, samples))

    return Edited(occupancy=0.5)


def having(**attributes):
    task = Doubling(occupancy=0.5)
    for name, make in attributes.items():
        setattr(task, name, make(task))
    return task


def scored_by(**attributes):
    return having(
        objective=lambda task: type("Odd", (Regression,), attributes)(task.description.output_scaling)
    )


def squared_before_masking(self, output, batch):
    return Tally.per_sample((output - batch.y).square(), ~batch.y.isnan())


@pytest.mark.parametrize(
    ("make", "check", "words"),
    [
        (lambda: editing(lambda b: b._replace(y=b.y[..., 0])), "shapes", "y has shape"),
        (lambda: editing(lambda b: b._replace(y=b.y + 1), Signs), "shapes", "classes"),
        (lambda: having(description=lambda t: replace(t.description, d_input=2)), "shapes", "width"),
        (lambda: editing(lambda b: b._replace(present=None)), "masks", "NaN at a present cell"),
        (lambda: editing(lambda b: b._replace(y=b.y.nan_to_num())), "masks", "absent cell is scored"),
        (lambda: editing(lambda b: b._replace(x=b.x + torch.rand(1))), "determinism", "twice"),
        (lambda: editing(lambda b: b._replace(x=b.x - b.x.nanmean())), "batch independence", "batch mates"),
        (lambda: having(batch=lambda t: lambda _, i: Doubling.batch(t, "val", i)), "splits", "same samples"),
        (lambda: scored_by(loss=squared_before_masking), "gradients", "NaN"),
        (lambda: having(baselines=lambda t: lambda: {"copy": lambda b: b.x / 0}), "metrics", "'copy'"),
        (lambda: scored_by(higher_is_better=True), "trainability", "higher_is_better"),
    ],
)
def test_a_broken_task_fails(make, check, words):
    assert words in failures(check_task, make())[check]
