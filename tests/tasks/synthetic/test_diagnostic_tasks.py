"""Each task's targets against a naive loop over cells that reads the inputs alone."""

import itertools

import numpy as np
import pytest
import torch
from commands import config_of
from hypothesis import given, settings
from hypothesis import strategies as st

from tdtrain.config.build import build_task
from tdtrain.data.evaluator import SplitBatches, score_split
from tdtrain.errors import UsageError
from tdtrain.tasks import Diffusion, Gather, Recall, Transpose
from tdtrain.testing import check_task

quick = settings(max_examples=12, derandomize=True, deadline=None, database=None)
shapes = st.lists(st.integers(2, 4), min_size=1, max_size=3)
masks = st.fixed_dictionaries(
    {"occupancy": st.sampled_from([1.0, 0.75]), "mask": st.sampled_from(["fixed", "per_sample"])}
)


def samples(task):
    batch = task.batch("test", torch.arange(3))
    return list(zip(batch.x.numpy(), batch.y.numpy(), strict=True))


def present_cells(x):
    return [cell for cell in np.ndindex(x.shape[:-1]) if not np.isnan(x[cell][0])]


def moved(cell, axis, place):
    return tuple(place if i == axis else at for i, at in enumerate(cell))


@quick
@given(shapes, masks, st.integers(0, 2), st.sampled_from(["shared", "per_line"]))
def test_gather_copies_the_cell_that_is_named(shape, mask, axis, permutation):
    axis %= len(shape)
    for x, y in samples(Gather(shape=shape, axis=axis, permutation=permutation, **mask)):
        wanted = np.full_like(y, np.nan)
        for cell in present_cells(x):
            wanted[cell] = x[moved(cell, axis, x[cell][1:].argmax())][0]
        np.testing.assert_array_equal(y, wanted)


@pytest.mark.parametrize("permutation", ["shared", "per_line"])
def test_gather_shuffles_lines_alike_only_when_shared(permutation):
    for x, _ in samples(Gather(shape=[5, 6], permutation=permutation)):
        lines = {tuple(line) for line in x[..., 1:].argmax(-1)}
        assert all(sorted(line) == list(range(6)) for line in lines)
        assert (len(lines) == 1) == (permutation == "shared")


@quick
@given(
    masks, st.permutations(range(3)), st.integers(1, 3), st.lists(st.integers(1, 2), min_size=3, max_size=3)
)
def test_transpose_mirrors_within_tiles(mask, axes, tile, tiles):
    a, b = axes[:2]
    for x, y in samples(Transpose(shape=[n * tile for n in tiles], swap=(a, b), tile=tile, **mask)):
        wanted = np.full_like(y, np.nan)
        for cell in present_cells(x):
            i, j = cell[a], cell[b]
            wanted[cell] = x[moved(moved(cell, a, i - i % tile + j % tile), b, j - j % tile + i % tile)]
        np.testing.assert_array_equal(y, wanted)


def test_transpose_is_the_matrix_transpose_by_default():
    for x, y in samples(Transpose(shape=[5, 5])):
        np.testing.assert_array_equal(y[..., 0], x[..., 0].T)


@quick
@given(shapes, masks, st.integers(1, 4), st.integers(2, 5))
def test_recall_answers_each_query_with_its_keys_value(shape, mask, n_pairs, n_values):
    for x, y in samples(Recall(shape=[*shape, 4], n_pairs=n_pairs, n_values=n_values, **mask)):
        cells = present_cells(x)
        pairs = [cell for cell in cells if x[cell][n_pairs:].any()]
        table = {x[cell][:n_pairs].argmax(): x[cell][n_pairs:].argmax() for cell in pairs}
        wanted = np.full_like(y, -1)
        for cell in set(cells) - set(pairs):
            wanted[cell] = table[x[cell][:n_pairs].argmax()]
        assert len(table) == len(pairs) == max(min(n_pairs, len(cells) - 1), 1)
        np.testing.assert_array_equal(y, wanted)


def next_frame(task, frame, velocity):
    cells = present_cells(frame)
    for _ in range(task.substeps):
        after = frame.copy()
        for cell, axis, way in itertools.product(cells, range(len(velocity)), (1, -1)):
            if (neighbour := moved(cell, axis, cell[axis] + way)) in cells:
                share = (task.spread / 2 + max(way * task.drift * velocity[axis], 0)) / len(velocity)
                after[cell] -= share * frame[cell]
                after[neighbour] += share * frame[cell]
        frame = after
    return frame


@quick
@given(shapes, masks, st.integers(1, 2))
def test_diffusion_hands_shares_to_present_neighbours(shape, mask, substeps):
    task = Diffusion(shape=shape, frames=3, substeps=substeps, **mask)
    velocities = task.batch("test", torch.arange(3)).extra["velocity"].numpy()
    for (x, y), velocity in zip(samples(task), velocities, strict=True):
        later = np.stack([next_frame(task, frame, velocity) for frame in x])
        np.testing.assert_allclose(x[1:], later[:-1], atol=1e-5)
        np.testing.assert_allclose(y[1:], later[1:], atol=1e-5)
        assert np.isnan(y[0]).all()


def test_a_rollout_feeds_predictions_back():
    task = Diffusion(shape=[4, 3], rollout=3, n_test=5)

    def oracle(batch, bias=0.0):
        frames = zip(batch.x[:, -1].numpy(), batch.extra["velocity"].numpy(), strict=True)
        last = torch.tensor(np.stack([next_frame(task, *each) for each in frames]))
        return last.unsqueeze(1).expand_as(batch.x) + bias

    assert task.rollout_error(oracle, 2) < 1e-10
    task.drift = 0.0  # a uniform bias then stays uniform, and adds up
    assert task.rollout_error(lambda batch: oracle(batch, 1.0), 2) == pytest.approx((1 + 4 + 9) / 3)


@pytest.mark.parametrize("name", ["gather", "transpose", "recall", "diffusion"])
@pytest.mark.slow
def test_each_config_makes_a_sound_task(name):
    keys = ["task.shape=[2,4,4]", "task.occupancy=0.6"]
    check_task(build_task(config_of(f"task={name}", *keys)))


@pytest.mark.parametrize(("kind", "level"), [(Gather, 1.0), (Transpose, 1.0), (Recall, 1 / 8)])
def test_chance_is_at_its_theoretical_level(kind, level):
    task = kind()
    score = score_split(SplitBatches(task, "test", 512), task.baselines(), {}, torch.device("cpu"))["chance"]
    assert score.metrics[task.objective.metric] == pytest.approx(level, rel=0.1)


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        (Transpose, {"shape": [4, 6]}, "task.tile"),
        (Transpose, {"shape": [4]}, "two different axes"),
        (Transpose, {"swap": ("row", 0)}, "two different axes"),
        (Recall, {"shape": [2, 2], "n_pairs": 4}, "no cell for a query"),
        (Diffusion, {"spread": 0.6, "drift": 0.6}, "more than 1"),
        (Gather, {"axis": 2}, "no axis 2"),
    ],
)
def test_impossible_settings_are_refused(kind, options, message):
    with pytest.raises(UsageError, match=message):
        kind(**options)
