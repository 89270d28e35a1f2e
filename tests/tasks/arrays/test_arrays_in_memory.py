import pickle

import numpy as np
import pytest
import torch

from tdtrain.data.draws import Draw
from tdtrain.errors import UsageError
from tdtrain.tasks import Arrays

RNG = np.random.default_rng(0)
X = RNG.normal(size=(20, 5, 6)).astype(np.float32)
PRESENT = RNG.random(X.shape) < 0.7
DRAW = Draw(0, 3, 8)


def doubled(x, present):
    return 2 * x


def same_batches(first, second):
    torch.testing.assert_close(
        first.train_batch(DRAW), second.train_batch(DRAW), equal_nan=True, rtol=0, atol=0
    )


@pytest.mark.parametrize("convert", [np.array, torch.tensor])
@pytest.mark.parametrize("present", [PRESENT, PRESENT[0]])
def test_arrays_in_memory_are_read_as_a_file_is_and_left_alone(tmp_path, convert, present):
    arrays = {"x": X, "y": -X, "present": present}
    np.savez(tmp_path / "data.npz", **arrays)
    given = {name: convert(values) for name, values in arrays.items()}
    task = Arrays(**given)
    same_batches(pickle.loads(pickle.dumps(task)), Arrays(tmp_path / "data.npz"))
    for field in task.train_batch(DRAW)[:2]:
        field.zero_()
    assert all(np.array_equal(given[name], arrays[name]) for name in arrays)


def test_the_summary_gives_the_share_of_present_cells():
    assert (
        Arrays(x=X, y=-X, present=PRESENT)
        .summary()["lattice"]
        .endswith(f"{PRESENT.mean():.0%} present in each sample")
    )
    assert "present" not in Arrays(x=X, y=-X).summary()["lattice"]


def test_memory_maps_are_pickled_as_their_place_in_the_file(tmp_path):
    x = RNG.normal(size=(400, 16, 16))
    np.save(tmp_path / "x.npy", x)
    np.save(tmp_path / "y.npy", np.arange(400) % 2)
    mapped = np.load(tmp_path / "x.npy", mmap_mode="r")
    for task in (Arrays(tmp_path), Arrays(x=mapped[301:5:-1, 2:], y=np.arange(296.0))):
        pickled = pickle.dumps(pickle.loads(pickle.dumps(task)))
        assert len(pickled) < x.nbytes / 10
        same_batches(pickle.loads(pickled), task)


def test_predictions_are_of_the_kind_that_was_given(tmp_path):
    trained = Arrays(x=X, y=-X).description
    np.savez(tmp_path / "new.npz", x=X)
    for data, kind in ((X, np.ndarray), (torch.tensor(X), torch.Tensor), (tmp_path / "new.npz", np.ndarray)):
        y = Arrays.predict_data(trained, {}, doubled, data)
        assert isinstance(y, kind) and np.array_equal(y, 2 * X)
    assert np.array_equal(Arrays.predict_data(trained, {}, doubled, (X, PRESENT))[PRESENT], 2 * X[PRESENT])
    with pytest.raises(UsageError, match="never saw a missing input"):
        Arrays.predict_data(trained, {}, doubled, X * np.nan)


def test_classes_are_predicted_as_labels():
    labels = np.where(X[:, 0, 0] > 0, "up", "down")
    trained = Arrays(x=X, y=labels).description
    y = Arrays.predict_data(trained, {}, lambda x, _: x[:, 0, 0] * torch.tensor([-1, 1]), X)
    assert y.tolist() == labels.tolist()


def test_new_arrays_are_all_tested():
    trained = Arrays(x=X, y=-X).description
    task = Arrays.for_evaluation(trained, path=None, x=X[:7] + 1, y=X[:7])
    assert np.array_equal(task.batch("test", torch.arange(task.size("test"))).y[..., 0], X[:7])


def test_a_periodic_axis_is_shifted_and_reflected_with_no_cell_lost():
    x = torch.arange(5.0).view(1, 5, 1).expand(20, 5, 3) + 10 * torch.arange(3.0)
    task = Arrays(
        x=x, y=-x, names=["ring", "line"], periodic=["ring"], symmetries=["shift"], allow_copies=True
    )
    batch = task.train_batch(Draw(0, 0, 64))
    assert task.description.lattice.periodic == ("ring",) and torch.equal(batch.y, -batch.x)
    assert {tuple(each.flatten().tolist()) for each in batch.x} == {
        tuple(x[0].roll(step, 0).flatten().tolist()) for step in range(5)
    }
    on_a_torus = Arrays(
        x=x, y=x, names=["a", "b"], periodic=["a", "b"], symmetries=["reflect"], allow_copies=True
    )
    assert not on_a_torus.train_batch(Draw(0, 0, 16)).x.isnan().any()
