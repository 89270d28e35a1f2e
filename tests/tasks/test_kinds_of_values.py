"""Each reader gives each kind of value whole, or refuses it with its cause, also after training."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pytest
import torch
from value_readers import HEIGHT, READERS, SPLITS, WIDTH, N, first_tested, predicted

from tdtrain.errors import UsageError
from tdtrain.tasks import Arrays, Datasets, Images, Trajectories

LEVELS = np.random.default_rng(0).integers(0, 200, (N, HEIGHT, WIDTH, 7))
THREE, GAP = LEVELS[..., :3], np.zeros((N, HEIGHT, WIDTH, 3), bool)
GAP[:, :3, :4] = True
GAPPED = np.where(GAP, np.nan, THREE)


class Kind(NamedTuple):
    stored: Any
    needs: str = ""
    truth: np.ndarray = THREE
    """The same up to each channel's scale, with NaN where missing."""
    tags: Mapping = {}
    keys: Mapping = {}


def coded(code, dtype):
    return np.where(GAP, code, THREE).astype(dtype)


KINDS = {
    "bytes": Kind(THREE.astype("u1")),
    "dim 16 bits": Kind((THREE + 256).astype("u2")),
    "16 bits that span their range": Kind((THREE * 300 + 7).astype("u2")),
    "signed 16 bits": Kind((THREE - 1000).astype("i2"), "signs"),
    "32-bit integers": Kind((THREE + 2 * 10**9).astype("i4"), "signs"),
    "float64 with an offset": Kind(1e9 + THREE / 100, "floats"),
    "bands in very different units": Kind(THREE * [1e-6, 1, 1e4] + [0, 1e10, 0], "floats"),
    "beyond float32": Kind(THREE * 1e50, "floats"),
    "bfloat16": Kind(torch.tensor(THREE, dtype=torch.bfloat16).requires_grad_(), "tensors"),
    "two bands": Kind(LEVELS[..., :2].astype("u1"), truth=LEVELS[..., :2]),
    "four bands": Kind(LEVELS[..., :4].astype("u1"), truth=LEVELS[..., :4]),
    "seven bands": Kind(LEVELS.astype("u2"), "bands", LEVELS),
    "NaN": Kind(GAPPED.astype("f4"), "floats", GAPPED),
    "masked floats": Kind(np.ma.array(coded(1e6, "f4"), mask=GAP), "masks", GAPPED),
    "masked integers": Kind(np.ma.array(coded(7, "i2"), mask=GAP), "masks", GAPPED),
    "a tagged code": Kind(coded(-9999, "f4"), "fills", GAPPED, {"_FillValue": -9999}),
    "a tagged code in bytes": Kind(coded(255, "u1"), "fills", GAPPED, {"_FillValue": 255}),
    "a tag that is overruled": Kind(
        THREE.astype("i2"), "fills", tags={"_FillValue": 9}, keys={"not_missing": [9]}
    ),
    "packed": Kind(-THREE.astype("i2"), "packing", tags={"scale_factor": -0.5, "add_offset": 273.0}),
    "a named code": Kind(coded(9999, "u2"), "", GAPPED, keys={"missing": [9999]}),
    "a spike that is real": Kind(coded(-200, "i2"), "signs", coded(-200, int), keys={"not_missing": [-200]}),
    "a spike at 0": Kind(np.where(GAP, 0, THREE + 900).astype("u2"), truth=np.where(GAP, 0, THREE + 900)),
}
REFUSED = {
    "complex": (Kind(THREE * (1 + 1j), "floats"), "complex.*imaginary parts"),
    "a usual code": (Kind(coded(9999, "u2")), r"holds 9999.*missing=\[9999\]"),
    "a code that is on no list": (Kind(coded(-200, "f4"), "floats"), r"holds -200.*not_missing=\[-200\]"),
}


def held(kinds):
    return [
        (reader, name)
        for reader in READERS
        for name, kind in kinds.items()
        if kind.needs in {"", *READERS[reader].holds}
    ]


def stored(reader, kind, root):
    root.mkdir(exist_ok=True)
    keys, data = READERS[reader].store(root, kind.stored, kind.tags)
    splits = {"allow_copies": True} if READERS[reader].task is Datasets else SPLITS
    return keys | splits | kind.keys, data


def assert_whole(x, truth, task):
    """Missing cells are NaN, absent or of the mean. The others are the truth, up to scale."""
    known = ~np.isnan(truth[..., 0])

    def standardised(values):
        return (values - values[known].mean(0)) / values[known].std(0)

    assert x.shape == truth.shape
    np.testing.assert_allclose(standardised(x)[known], standardised(truth)[known], atol=1e-4)
    if isinstance(task, Arrays | Datasets):
        assert np.isnan(x[~known]).all()
    elif isinstance(task, Trajectories):
        assert np.array_equal(task.description.lattice.mask, known)
    else:
        np.testing.assert_allclose(standardised(x)[~known], 0, atol=0.01)


@pytest.mark.parametrize(("reader", "name"), held(KINDS))
def test_values_arrive_whole(reader, name, tmp_path):
    kind, build = KINDS[name], READERS[reader].task
    keys, data = stored(reader, kind, tmp_path)
    task = build(**keys)
    for x, sample in map(first_tested, (task, build.for_evaluation(task.description, **keys))):
        assert_whole(x, kind.truth[sample], task)
    assert_whole(predicted(task, dict(kind.keys), data), kind.truth[0], task)


@pytest.mark.parametrize(("reader", "name"), held({name: kind for name, (kind, _) in REFUSED.items()}))
def test_what_cannot_arrive_whole_is_refused_with_its_cause(reader, name, tmp_path):
    (kind, cause), build = REFUSED[name], READERS[reader].task
    task = build(**stored(reader, KINDS["dim 16 bits"], tmp_path / "clean")[0])
    keys, data = stored(reader, kind, tmp_path / "other")
    for attempt in (
        lambda: build(**keys),
        lambda: build.for_evaluation(task.description, **keys),
        lambda: predicted(task, {}, data),
    ):
        with pytest.raises(UsageError, match=cause):
            attempt()


@pytest.mark.parametrize("lacking", [1, 3])
@pytest.mark.parametrize("reader", READERS)
def test_data_that_lacks_a_channel_of_the_run_is_refused(reader, lacking, tmp_path):
    build = READERS[reader].task
    task = build(**stored(reader, KINDS["four bands"], tmp_path / "whole")[0])
    keys, data = stored(reader, Kind(LEVELS[..., lacking:4].astype("u1")), tmp_path / "other")
    for attempt in (
        lambda: build.for_evaluation(task.description, **keys),
        lambda: predicted(task, {}, data),
    ):
        with pytest.raises(UsageError, match=r"channel|band|shape"):
            attempt()


@pytest.mark.parametrize("name", ["seven bands", "float64 with an offset", "a named code", "NaN"])
def test_a_run_on_image_files_takes_the_same_images_from_memory(name, tmp_path):
    kind = KINDS[name]
    task = Images(**stored("images in TIFF", kind, tmp_path)[0])
    masked = np.ma.masked_invalid(kind.stored)
    assert_whole(predicted(task, dict(kind.keys), masked), kind.truth[0], task)


def test_bytes_are_not_taken_for_measurements_in_other_units(tmp_path):
    task = Images(**stored("images in TIFF", KINDS["NaN"], tmp_path)[0])
    with pytest.raises(UsageError, match="have only 8 bits"):
        predicted(task, {}, THREE.astype("u1"))


@pytest.mark.parametrize("reader", ["images in TIFF", "scans in planar TIFF"])
def test_a_run_on_any_number_of_bands_has_its_figures(reader, tmp_path):
    task = READERS[reader].task(**stored(reader, KINDS["seven bands"], tmp_path)[0])
    assert task.findings(next(iter(task.baselines().values())), 2).figures
