"""What pretraining hides, and the model that restores it."""

import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tdtrain import Lattice, LatticeModel
from tdtrain.costs.meter import FlopMeter
from tdtrain.data import Draw
from tdtrain.data.pretraining import MaskedTask, Masking
from tdtrain.models.autoencoder import MaskedAutoencoder
from tdtrain.tasks import Cumsum


@settings(max_examples=30)
@given(
    st.lists(st.tuples(st.integers(1, 6), st.integers(1, 3)), min_size=1, max_size=3), st.floats(0.05, 0.95)
)
def test_whole_blocks_are_hidden_in_the_given_share(axes, ratio):
    (shape, block), rng = zip(*axes, strict=True), torch.Generator().manual_seed(0)
    masking, exists = Masking(ratio, block), torch.rand(3, *shape, generator=rng) < 0.7
    hidden = masking.hidden(exists, torch.rand(3, *masking.grid(shape), generator=rng))
    assert not (hidden & ~exists).any()
    for own, gone in zip(exists, hidden, strict=True):
        spans = ([slice(start, start + size) for start in range(0, length, size)] for length, size in axes)
        states = [gone[box][own[box]] for box in itertools.product(*spans) if own[box].any()]
        assert all(state.all() or not state.any() for state in states)
        wanted = min(max(round(ratio * len(states)), 1), len(states) - 1) if states else 0
        assert sum(bool(state.all()) for state in states) == wanted


def test_a_batch_has_each_input_once_as_input_or_as_target():
    task = Cumsum(shape=[4, 4], occupancy=0.7)
    masked, whole = MaskedTask(task, Masking(0.75, [1, 1])), task.train_batch(Draw(0, 3, 4))
    batch = masked.train_batch(Draw(0, 3, 4))
    scored = ~batch.y[..., 0].isnan()
    assert torch.equal(batch.present ^ scored, whole.present)
    assert batch.x[scored].isnan().all()
    assert torch.equal(batch.y[scored], whole.x[scored])
    assert torch.equal(batch.x[batch.present], whole.x[batch.present])
    assert torch.equal(masked.train_batch(Draw(0, 3, 4, slice(1, None, 2))).present, batch.present[1::2])
    alone, together = (masked.batch("val", torch.tensor(rows)).present for rows in ([2], [0, 1, 2]))
    assert torch.equal(alone[0], together[2])


@pytest.mark.parametrize(
    "options",
    [
        {"composition": "flatten", "patch": 2, "overlap": 1, "d_cell": 4},
        {"composition": "axial", "mixer": "gru", "time_patch": 2},
        {"composition": "window", "window": 2, "stages": [1, 1]},
        {"composition": "kernel"},
    ],
)
def test_hidden_cells_are_restored_from_the_visible_ones_alone(options):
    torch.manual_seed(0)
    model = MaskedAutoencoder(Lattice((4, 5), time=True), 2, 2, d_model=8, d_decoder=8, **options).double()
    x, visible = torch.randn(2, 3, 4, 5, 2).double().requires_grad_(), torch.rand(2, 3, 4, 5) < 0.3
    y = model(x, visible)
    assert y.shape == x.shape
    torch.testing.assert_close(model(torch.where(visible[..., None], x, torch.nan), visible), y)
    y[0][~visible[0]].square().sum().backward()
    assert x.grad[0][visible[0]].ne(0).all()
    assert not x.grad[1].any()
    assert all(weight.grad is not None for weight in model.parameters())  # or DDP would stop


@pytest.mark.parametrize("composition", ["flatten", "window"])
def test_the_encoder_pays_for_visible_tokens_only(composition):
    model = LatticeModel(Lattice((28, 28)), 1, 1, composition, patch=4)
    x, exists = torch.randn(8, 28, 28, 1), torch.ones(8, 28, 28, dtype=torch.bool)
    hidden = Masking(0.75, [4, 4]).hidden(
        exists, torch.rand(8, 7, 7, generator=torch.Generator().manual_seed(0))
    )

    def flops(present):
        with FlopMeter() as meter, torch.no_grad():
            model.encode(x, present)
        return sum(meter.flops.values())

    assert 0.15 < flops(~hidden) / flops(None) < 0.35
