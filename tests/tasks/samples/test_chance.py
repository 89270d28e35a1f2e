"""Where targets are independent of inputs, no task lets a model that memorises score above chance."""

import numpy as np
import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from PIL import Image

from tdtrain import UsageError
from tdtrain.tasks import Arrays, Datasets, Images, Segmentation, Trajectories

SIDE, N = 8, 120


def repeated(rng, width):
    return rng.normal(size=(N // 4, width))[rng.permutation(N) % (N // 4)]


def nearly_repeated(rng, width):
    return repeated(rng, width) + 0.03 * rng.normal(size=(N, width))


def grouped(rng, width):
    """Slices of six things, in a row. The last thing is far more than a tenth."""
    return np.repeat(rng.normal(size=(6, width)), [10, 15, 20, 20, 20, 35], 0) + 0.2 * rng.normal(
        size=(N, width)
    )


def drifting(rng, width):
    steps = rng.normal(size=(N + 5, width))
    return np.stack([steps[i : i + 6].sum(0) for i in range(N)]) / 6**0.5


def arrays(x, y, folder, **keys):
    return Arrays(x=x, y=y, **keys)


def datasets(x, y, folder, shuffle=False, **keys):
    """The user has split them."""
    samples = list(zip(x[..., None], y[..., None], strict=True))
    train, val, test = np.split(
        np.random.default_rng(0).permutation(N) if shuffle else np.arange(N), [96, 108]
    )
    return Datasets(*([samples[i] for i in rows] for rows in (train, val, test)), **keys)


def segmentation(x, y, folder, **keys):
    return Segmentation(images=x, masks=(y > 0).astype(np.uint8), augment=0, **keys)


def trajectories(x, y, folder, **keys):
    return Trajectories(np.stack([x, y], 1), context=1, rollout=1, periodic=[], rank=2, **keys)


def recalled(task):
    """For each test sample, its target and that of the nearest training sample."""

    def whole(split):
        batches = list(task.batches(split, 1))
        return (
            torch.cat([batch[field] for batch in batches]).reshape(len(batches), -1).double()
            for field in (0, 1)
        )

    (known, answers), (x, y) = whole("train"), whole("test")
    return y, answers[torch.cdist(x, known).argmin(1)]


def correlation(build, kind, seed, **keys):
    x, y = kind(np.random.default_rng(seed), 2 * SIDE**2).reshape(N, 2, SIDE, SIDE).swapaxes(0, 1)
    return float(torch.corrcoef(torch.stack(recalled(build(x, y, None, **keys))).flatten(1))[0, 1])


@pytest.mark.parametrize("kind", [repeated, nearly_repeated, grouped, drifting])
@pytest.mark.parametrize("build", [arrays, datasets, segmentation, trajectories])
@settings(derandomize=True, deadline=None, max_examples=3, phases=[Phase.generate])
@given(seed=st.integers(0, 2**16))
def test_fields(build, kind, seed):
    try:
        assert correlation(build, kind, seed) < 0.3
    except UsageError as refusal:  # the user's own splits may leave nothing that is independent
        if build is not datasets or "allow_copies" not in str(refusal):
            raise


@pytest.mark.parametrize("kind", [repeated, nearly_repeated, grouped, drifting])
@pytest.mark.parametrize("build", [arrays, datasets, segmentation, trajectories])
def test_a_plain_shuffle_would_flatter(build, kind):
    assert correlation(build, kind, 0, shuffle=True, allow_copies=True) > 0.5


@pytest.mark.slow
@pytest.mark.parametrize("kind", [repeated, nearly_repeated, grouped, drifting])
def test_pictures(kind, tmp_path):
    hits = {False: [], True: []}
    for seed in range(6):
        values = kind(np.random.default_rng(seed), SIDE**2 + 1)
        labels = values[:, 0] > np.median(values[:, 0]) if kind is drifting else values[:, 0].round(0) % 2
        if kind is grouped:
            labels = np.repeat(np.random.default_rng(seed).permutation(6) % 2, [10, 15, 20, 20, 20, 35])
        for number, (row, label) in enumerate(zip(values, labels, strict=True)):
            (folder := tmp_path / str(seed) / str(int(label))).mkdir(parents=True, exist_ok=True)
            pixels = (128 + 30 * row[1:]).clip(0, 255).astype(np.uint8).reshape(SIDE, SIDE)
            Image.fromarray(pixels).save(folder / f"{number}.png")
        for leaks, found in hits.items():
            y, guess = recalled(Images(tmp_path / str(seed), shuffle=leaks, allow_copies=leaks))
            found.append(float((y == guess).double().mean()))
    assert np.mean(hits[False]) < 0.68 < np.mean(hits[True])
