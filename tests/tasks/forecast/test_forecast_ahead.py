"""Training batches that are made several steps at a time."""

import pytest
import torch
from forecast_samples import COLUMNS, sales

from tdtrain.data.draws import Draw
from tdtrain.tasks import Table
from tdtrain.tasks.forecast import ahead

DRAWS = [
    Draw(seed, step, 4, share)
    for seed, step in [(0, 5), (0, 6), (0, 6), (0, 1), (1, 2), (0, 17), (0, 18), (0, 19)]
    for share in (slice(0, 1), slice(1, 4))
]


@pytest.mark.parametrize("mix", [False, True])
def test_they_equal_batches_made_alone_in_any_order_and_whatever_was_done_to_earlier_ones(mix, monkeypatch):
    table = sales(steps=90)
    table = table[(table["shop"] != "c") | (table.index > 60)]  # so that only some batches need a mask
    task = Table(table, **COLUMNS, context=7, smoothing=False, mix=mix)
    with monkeypatch.context() as patch:
        patch.setattr(ahead, "MOST_STEPS", 1)
        alone = [task.train_batch(draw) for draw in DRAWS]
    assert {each.present is None for each in alone} == {True, not mix}
    for draw, expected in zip(DRAWS, alone, strict=True):
        batch = task.train_batch(draw)
        torch.testing.assert_close(batch, expected, equal_nan=True)
        batch.x.zero_()
