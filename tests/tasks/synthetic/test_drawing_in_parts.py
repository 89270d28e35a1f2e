"""A generated sample is a function of its seed and of each cell, however it is shared."""

import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from lone_slab import Alone

from tdtrain.data import Batch, Planes, SyntheticTask
from tdtrain.data.draws import Draw, generator
from tdtrain.data.planes import exact_mask, random_masks
from tdtrain.tasks import Cumsum, Diffusion, Gather, Occupancy, Recall, Transpose
from tdtrain.tasks.synthetic.walk import walk

DRAW = Draw(0, 3, 3)
MASKS = [{"occupancy": 1}, {"occupancy": 0.6}, {"occupancy": 0.6, "mask": "fixed"}]


@pytest.fixture(autouse=True)
def short_pilot(monkeypatch):
    monkeypatch.setattr("tdtrain.data.synthetic.PILOT_CELLS", 2**9)


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    kind=st.sampled_from([Cumsum, Occupancy, Gather, Transpose, Recall, Diffusion]),
    shape=st.lists(st.sampled_from([2, 4, 6, 10]), min_size=2, max_size=3).filter(lambda own: max(own) > 2),
    keys=st.sampled_from(MASKS),
    choice=st.integers(0, 5),
    count=st.integers(2, 4),
    draws=st.sampled_from(["parts", "parts", "whole"]),
)
def test_slabs_are_the_bits_of_the_whole_samples(kind, shape, keys, choice, count, draws):
    axis = {"axis": choice % len(shape)}
    own = {
        Gather: axis | {"permutation": ("shared", "per_line")[choice // 3]},
        Transpose: {"tile": 2, "swap": (0, -1)},
        Recall: {"n_pairs": 3},
        Diffusion: {"frames": 2},
    }
    task = kind(shape=shape, draws=draws, **keys, **own.get(kind, axis))
    for make in (lambda task: task.train_batch(DRAW), lambda task: task.batch("val", torch.arange(2))):
        whole = make(task)
        for share in (Alone(shape, index, count) for index in range(count)):
            part = make(task.shared(share))
            assert_same(part[:2], [share.cut(field, 1 + task.time) for field in whole[:2]])
            assert_same(part[2:4], whole[2:4])
    assert_same(
        task.train_batch(DRAW._replace(share=slice(1, None))), task.train_batch(DRAW).take(slice(1, None))
    )


@pytest.mark.parametrize("keys", MASKS)
@pytest.mark.parametrize("axis", [0, 1])
def test_targets_follow_from_the_inputs(axis, keys):
    def drawn(kind, **own):
        batch = kind(**{"shape": (11, 5)} | own, draws="parts", **keys).train_batch(DRAW)
        assert batch.x.is_contiguous() and batch.y.is_contiguous()
        return batch.x, batch.y

    def check(y, expected, x):
        expected = torch.where(x[..., :1].isnan(), torch.nan, expected)
        torch.testing.assert_close(y, expected, equal_nan=True)

    x, y = drawn(Cumsum, axis=axis)
    check(y, x.nan_to_num().cumsum(1 + axis), x)
    x, y = drawn(Occupancy, axis=axis)
    check(y, x.nanmean(1 + axis, keepdim=True), x)
    x, y = drawn(Gather, axis=axis)
    check(y, x[..., :1].gather(1 + axis, x[..., 1:].argmax(-1, keepdim=True)), x)
    x, y = drawn(Transpose, shape=(5, 5))
    check(y, x.transpose(1, 2), x)
    for x, y in zip(*drawn(Recall, n_pairs=4), strict=True):
        held = x[x[..., 4:].sum(-1) == 1]
        values = dict(zip(held[:, :4].argmax(1).tolist(), held[:, 4:].argmax(1).tolist(), strict=True))
        assert len(held) == len(values) == 4 and (y >= 0).sum() == (~x[..., 0].isnan()).sum() - 4
        assert y[y >= 0].tolist() == [values[key] for key in x[y >= 0][:, :4].argmax(1).tolist()]


@pytest.mark.parametrize(
    "make", [lambda planes: planes.normal("x"), lambda own: walk(own, 0, 11).diff(dim=1)]
)
def test_the_values_of_present_cells_are_independent_and_standard_normal(make):
    mask = torch.arange(22).view(11, 2) % 5 != 2
    x = make(Planes(range(3000), mask.expand(3000, 11, 2), 0, 11))[:, mask].double()
    assert x.mean(0).abs().max() < 0.07
    assert (x.T.cov() - torch.eye(x.shape[1])).abs().max() < 0.09
    assert float(x.pow(4).mean()) == pytest.approx(3, abs=0.15)


@pytest.mark.parametrize(("cells", "count"), [(7, 1), (7, 7), (64, 20), (150_000, 15_000), (150_000, 3)])
def test_a_fixed_mask_has_the_cells_with_the_least_noise(cells, count):
    noise = torch.rand(cells, generator=generator(0))
    assert torch.equal(exact_mask([cells], count, generator(0)), noise <= noise.kthvalue(count).values)


def test_masks_have_their_occupancy_and_none_is_empty():
    assert float(random_masks([0, 1], (301, 301), 0.1).float().mean()) == pytest.approx(0.1, abs=0.003)
    assert random_masks(range(50), (3, 3), 0.01).flatten(1).any(1).all()


@pytest.fixture
def drawn_numbers(monkeypatch):
    counts, uniform = [], Planes.uniform

    def counted(*arguments):
        counts.append((values := uniform(*arguments)).numel())
        return values

    monkeypatch.setattr(Planes, "uniform", counted)
    return counts


@pytest.mark.parametrize(
    ("kind", "keys"),
    [
        *itertools.product([Cumsum, Occupancy], [{"shape": (24, 12, 12)}, {"shape": (4, 4, 384)}]),
        (Transpose, {"shape": (48, 48)}),
        (Recall, {"shape": (48, 48)}),
        (Diffusion, {"shape": (192, 8)}),
    ],
)
def test_a_process_draws_no_more_than_its_share(kind, keys, drawn_numbers):
    def work(task, draw):
        drawn_numbers.clear()
        task.train_batch(draw)
        return sum(drawn_numbers)

    task, draw = kind(**keys), Draw(0, 0, 16)
    whole = work(task, draw)
    assert work(task, draw._replace(share=slice(5, None, 16))) == whole / 16
    for count in (2, 3, 4):
        shares = (Alone(keys["shape"], index, count) for index in range(count))
        assert max(work(task.shared(share), draw) for share in shares) <= 1.2 * whole / count


def test_a_huge_lattice_is_described_from_a_few_planes(drawn_numbers):
    task = Cumsum(shape=(256, 256, 256))
    assert sum(drawn_numbers) < 256**3 / 16
    assert task.description.output_scaling.std[0] == pytest.approx((257 / 2) ** 0.5, rel=0.05)


def test_a_task_with_only_generate_makes_just_its_own_samples():
    made = []

    class Doubled(SyntheticTask):
        def generate(self, present, rng):
            made.append(len(present))
            x = torch.randn(*present.shape, 1, generator=rng)
            return Batch(x, 2 * x)

    task = Doubled(shape=(40, 40))
    whole = task.train_batch(Draw(0, 0, 16))
    made.clear()
    assert_same(task.train_batch(Draw(0, 0, 16, slice(5, None, 16))), whole.take(slice(5, 6)))
    assert made == [1] and not task.makes_slabs


def test_a_subclass_is_drawn_by_its_own_generate():
    class Negated(Cumsum):
        def generate(self, present, rng):
            x, y, *_ = super().generate(present, rng)
            return Batch(x, -y)

    x, y, *_ = Negated(shape=(40, 40)).train_batch(DRAW)
    torch.testing.assert_close(y, -x.cumsum(2))
