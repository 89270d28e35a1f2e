import itertools

import pytest
import torch
from commands import train
from hypothesis import given, settings
from hypothesis import strategies as st

from tdtrain.data.draws import Draw
from tdtrain.errors import UsageError
from tdtrain.tasks import Cumsum, Diffusion, Gather, Occupancy, Recall, Transpose


@settings(derandomize=True, deadline=None, max_examples=25)
@given(
    kind=st.sampled_from([Cumsum, Occupancy]),
    shape=st.lists(st.integers(2, 3), min_size=1, max_size=4),
    axis=st.integers(0, 3),
    occupancy=st.sampled_from([0.5, 1.0]),
    mask=st.sampled_from(["fixed", "per_sample"]),
)
def test_targets_agree_with_a_loop(kind, shape, axis, occupancy, mask):
    axis %= len(shape)
    task = kind(shape=shape, axis=axis, occupancy=occupancy, mask=mask)
    batch = task.train_batch(Draw(0, 0, 2))
    x, y = batch.x[1, ..., 0], batch.y[1, ..., 0]
    present = task.lattice.mask if batch.present is None else batch.present[1]
    assert torch.equal(x.isnan(), ~present)
    assert torch.equal(y.isnan(), ~present)
    for cell in filter(lambda cell: present[cell], itertools.product(*map(range, shape))):
        places = range(cell[axis] + 1 if kind is Cumsum else shape[axis])
        line = [x[other].item() for i in places if present[other := (*cell[:axis], i, *cell[axis + 1 :])]]
        assert y[cell].item() == pytest.approx(sum(line) / (1 if kind is Cumsum else len(line)), abs=1e-5)


def test_splits_are_fixed_and_disjoint_and_training_batches_are_fresh():
    task, samples = Cumsum(), torch.arange(64)
    drawn = [task.batch(split, samples).x for split in ("val", "test")]
    drawn += [task.train_batch(Draw(0, step, 64)).x for step in range(2)]
    assert len(torch.cat(drawn).unique(dim=0)) == 256
    assert torch.equal(Cumsum().batch("val", samples).x, drawn[0])
    assert not torch.equal(Cumsum(seed=1).batch("val", samples).x, drawn[0])


@pytest.mark.slow
def test_chance_is_the_variance_and_the_model_beats_it(tmp_path):
    larger = ["model.d_model=16", "batch_size=32", "trainer.max_steps=250", "trainer.val_check_interval=250"]
    result = train(tmp_path, "task.shape=[2,4]", *larger)
    assert result["baselines"]["chance"]["test"]["mse"] == pytest.approx((1 + 2 + 3 + 4) / 4, rel=0.1)
    assert result["test"]["r2"] > 0.95


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (Cumsum, {"shape": [1024, 1024, 1024]}),
        (Cumsum, {"shape": [512, 512, 512], "draws": "whole"}),
        (Cumsum, {"shape": [1] * 100}),
        (Cumsum, {"n_val": 1e12}),
        (Gather, {"shape": [100_000]}),
        (Recall, {"n_values": 10**9}),
        (Diffusion, {"frames": 1000, "substeps": 1000}),
    ],
)
def test_limits_are_checked_before_anything_is_generated(kind, options, monkeypatch):
    monkeypatch.delattr(kind, "generate")
    with pytest.raises(UsageError, match="limit"):
        kind(**options)


def test_absent_cells_are_predicted_as_nan():
    task = Occupancy()
    batch = task.batch("test", torch.arange(3))
    y = Occupancy.predict_data(task.description, {}, lambda x, _: x.nan_to_num(), (batch.x, batch.present))
    assert torch.equal(y[..., 0].isnan(), ~batch.present)


@pytest.mark.parametrize(
    "keys", [{}, {"occupancy": 1}, {"occupancy": 0.6}, {"occupancy": 0.6, "mask": "fixed"}]
)
@pytest.mark.parametrize("kind", [Cumsum, Diffusion, Gather, Occupancy, Recall, Transpose])
def test_no_two_values_of_a_batch_share_memory(kind, keys):
    """A GPU's loader cannot pin such a tensor."""
    batch = kind(**keys).train_batch(Draw(0, 0, 3))
    for tensor in (batch.x, batch.y, batch.present):
        assert tensor is None or tensor.is_contiguous()
