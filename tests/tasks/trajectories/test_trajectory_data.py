"""Reading, splitting, augmenting and scoring trajectories."""

import h5py
import numpy as np
import pytest
import torch
from simulations import SHAPE, N, T, noise, write_pdebench, write_well

from tdtrain import Lattice, UsageError
from tdtrain.data.draws import Draw
from tdtrain.tasks import Trajectories
from tdtrain.tasks.trajectories.figures import energy_spectrum
from tdtrain.tasks.trajectories.objective import vrmse
from tdtrain.testing import check_task


@pytest.fixture
def well(tmp_path):
    for seed, split in enumerate(("train", "valid", "test")):
        write_well(tmp_path / "data" / split / "a.hdf5", seed)
    return tmp_path


def whole(task, split="test"):
    return task.batch(split, torch.arange(task.size(split)))


def test_the_wells_variables_reach_the_model_in_order(well, caplog):
    task = Trajectories(well, context=2)
    assert task.description.lattice == Lattice(SHAPE, ("x", "y"), periodic=["x"])
    assert [task.size(split) for split in ("train", "val", "test")] == [N * (T - 2)] * 3
    assert "energy" in caplog.text
    x, y, *_ = task.batch("test", torch.tensor([T - 2 + 1]))  # trajectory 1, frame 3
    with h5py.File(well / "data" / "test" / "a.hdf5") as file:
        keys = ("t0_fields/density", "t1_fields/velocity", "t2_fields/stress")
        frames = np.concatenate([file[key][1].reshape(T, *SHAPE, -1) for key in keys], -1)
        steady = [
            file["t0_fields/depth"][()][..., None],
            file["t1_fields/force"][1],
            file["scalars/heating"][1],
            0.1,
        ]
    steady = [np.broadcast_to(each, (*SHAPE, n)) for each, n in zip(steady, (1, 2, 1, 1), strict=True)]
    np.testing.assert_allclose(x[0], np.concatenate([frames[1], frames[2], *steady], -1))
    np.testing.assert_array_equal(y[0], frames[3])
    flat = Trajectories(well, write_well(well / ".flat.h5", 2, flat_tensor=True), context=2)
    assert torch.equal(whole(flat).x, whole(task).x)


def test_samples_and_vrmse_equal_those_of_the_wells_own_code(well):
    data = pytest.importorskip("the_well.data")
    theirs = data.WellDataset(str(well), well_split_name="test", n_steps_input=2, use_normalization=False)
    task, sample = Trajectories(well, context=2), theirs[8]
    x, y, *_ = task.batch("test", torch.tensor([8]))
    assert torch.equal(x[0, ..., :17], torch.cat([*sample["input_fields"], sample["constant_fields"]], -1))
    assert torch.equal(y, sample["output_fields"])
    metric = pytest.importorskip("the_well.benchmark.metrics").VRMSE()
    for scale in (1, 1e-4):
        guess, truth = scale * x[..., :7], scale * y
        torch.testing.assert_close(vrmse(guess, truth), metric(guess, truth, theirs.metadata))


def test_vrmse_follows_its_definition_and_leaves_out_nan():
    guess, y = noise(2, 5, 3, 2), noise(2, 5, 3, 2, seed=1) * 1e-3
    y[:, 0, 0] = np.nan
    expected = np.sqrt(np.nanmean((guess - y) ** 2, (1, 2)) / (np.nanvar(y, (1, 2), ddof=1) + 1e-7))
    np.testing.assert_allclose(vrmse(torch.tensor(guess), torch.tensor(y)), expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("layout", "steady"), [("burgers", 1), ("compressible", 3), ("incompressible", 2), ("groups", 0)]
)
def test_pdebenchs_layouts(layout, steady, tmp_path):
    frames = write_pdebench(path := tmp_path / "2D_periodic_Train.hdf5", layout)
    task = Trajectories(path, path, context=1, allow_copies=True)
    np.testing.assert_array_equal(whole(task).y, frames[:, 1:].reshape(-1, *frames.shape[2:]))
    assert task.description.d_input == frames.shape[-1] + steady
    assert all(task.description.lattice.wraps)


def test_arrays_as_users_save_them_give_the_same_samples(tmp_path):
    frames = noise(N, T, 9, 8)
    np.save(tmp_path / "a.npy", np.asfortranarray(frames.astype(">f8")))
    np.savez_compressed(tmp_path / "b.npz", u=frames[..., None], t=np.arange(T), x=np.arange(9), title="run")
    expected = whole(Trajectories(frames))
    assert expected.y.shape[1:] == (9, 8, 1)
    for data in (tmp_path / "a.npy", tmp_path / "b.npz", torch.tensor(frames)):
        assert torch.equal(whole(Trajectories(data)).x, expected.x)
    assert Trajectories(frames, rank=1).description.d_output == 8


def test_no_trajectory_is_in_two_splits_and_scaling_sees_only_training():
    frames = np.arange(10.0).reshape(10, 1, 1) + np.zeros((10, T, 5))
    task = Trajectories(frames)
    train, val, test = (set(whole(task, split).y.unique().tolist()) for split in ("train", "val", "test"))
    assert (len(train), len(val), len(test), len(train | val | test)) == (8, 1, 1, 10)
    assert task.description.input_scaling.mean[0] == pytest.approx(np.mean([*train]))


@pytest.mark.parametrize("keys", [{}, {"unroll": 2, "symmetries": ["shift", "flip"]}], ids=str)
def test_it_keeps_the_task_contract(keys, well):
    assert check_task(Trajectories(well, **keys)) is None


def derivatives(potential):
    """Its gradient, and the gradient's own, by central differences on a torus."""

    def gradient(values):
        return np.stack([np.roll(values, -1, axis) - np.roll(values, 1, axis) for axis in (-2, -1)], -1)

    first = gradient(potential)
    return first, np.stack([gradient(first[..., 0]), 2 * gradient(first[..., 1])], -2)


@pytest.mark.parametrize("declared", [True, False])
def test_symmetries_turn_vectors_and_pseudoscalars_with_the_grid(declared, tmp_path):
    def curl(vector):
        return derivatives(vector[..., 1])[0][..., 0] - derivatives(vector[..., 0])[0][..., 1]

    potential, flow = noise(N, T, 9, 9), noise(N, T, 9, 9, 2)
    np.savez(path := tmp_path / "a.npz", p=potential, slope=derivatives(potential)[0], v=flow, w=curl(flow))
    keys = {"vectors": ["slope", "v_0"], "pseudo": ["w"]} if declared else {}
    task = Trajectories(path, rank=2, periodic=["x", "y"], symmetries=["flip", "transpose", "shift"], **keys)
    batch = task.train_batch(Draw(0, 0, 16))
    for frame in (batch.x[..., 6:12].numpy(), batch.y.numpy()):
        assert np.allclose(derivatives(frame[..., 0])[0], frame[..., 1:3], atol=1e-5) == declared
        assert np.allclose(curl(frame[..., 3:5]), frame[..., 5], atol=1e-5) == declared


def test_symmetries_turn_the_wells_tensors_and_constant_vectors(tmp_path):
    with h5py.File(write_well(path := tmp_path / "a.h5"), "a") as file:
        velocity, force = file["t1_fields/velocity"][()], file["t1_fields/force"][()]
        file["t2_fields/stress"][...] = velocity[..., None] * force[:, None, :, :, None]
    task = Trajectories(path, periodic=[], context=1, symmetries=["flip", "transpose"])
    x, y, *_ = task.train_batch(Draw(0, 0, 16))
    torch.testing.assert_close(y[..., 3:], (y[..., 1:3, None] * x[..., None, 8:10]).flatten(-2))
    assert not torch.equal(y, Trajectories(path, context=1).train_batch(Draw(0, 0, 16)).y)


def test_training_through_a_rollout_feeds_back_predictions_and_their_gradients():
    task = Trajectories(noise(N, T, 5), context=2, unroll=3)
    batch, weight = task.train_batch(Draw(0, 0, 2)), torch.tensor(0.5, requires_grad=True)
    output = task.objective.output(lambda x, _: weight * x[..., :1], batch)
    frames = list(batch.x.split(1, -1))
    for _ in range(3):
        frames.append(frames[-1] + weight * frames[-2])
    got, expected = task.objective.predict(output, batch), torch.cat(frames[2:], -1)
    torch.testing.assert_close(*((each, torch.autograd.grad(each.sum(), weight)) for each in (got, expected)))


def test_fields_in_different_units_are_scored_each_by_itself(tmp_path):
    np.savez(path := tmp_path / "a.npz", p=1000 * noise(N, T, 9), u=noise(N, T, 9, seed=1))
    task = Trajectories(path)
    batch = whole(task)
    tallies = task.objective.tally(guess := task.baselines()["persistence"](batch), batch)
    assert task.objective.names == ("vrmse", "vrmse_p", "vrmse_u", "mse_p", "mse_u")
    for channel, name in enumerate("pu"):
        total, n = tallies[f"mse_{name}"]
        error = (guess - batch.y)[..., channel].double().square().mean()
        assert float(total.sum() / n.sum()) == pytest.approx(float(error))
        torch.testing.assert_close(tallies[f"vrmse_{name}"].total.float(), vrmse(guess, batch.y)[:, channel])


def test_a_wave_has_its_energy_in_its_own_shell():
    lattice, place = Lattice((16, 16), ("x", "y"), periodic=["x", "y"]), torch.arange(16) * torch.pi / 8
    spectrum = energy_spectrum((3 * place[:, None] + 4 * place).sin()[None, ..., None], lattice)
    torch.testing.assert_close(spectrum.flatten().float(), torch.eye(9)[5] / 4)


@pytest.mark.parametrize(
    ("spoil", "keys", "cause"),
    [
        (lambda file: file.write_bytes(file.read_bytes()[:3000]), {}, r"Cannot read .*b\.hdf5"),
        (lambda file: write_well(file, shape=(4, 5)), {}, r"b\.hdf5 is on \(4, 5\)"),
        (lambda file: write_pdebench(file, "compressible"), {}, r"b\.hdf5 lacks .*velocity"),
        (lambda file: h5py.File(file, "w").close(), {}, r"b\.hdf5 has neither"),
        (lambda file: write_well(file, viscosity=np.nan), {}, r"viscosity of .*b\.hdf5"),
        (lambda file: file.rename(file.parents[1] / file.name), {}, r"b\.hdf5 lies outside"),
        (None, {"context": T}, "task.context"),
        (None, {"ignore": ["densty"]}, "Did you mean 'density'"),
        (None, {"symmetries": ["shift_y"]}, "only a periodic axis"),
        (None, {"symmetries": ["transpose"]}, "axes that are alike"),
        (None, {"shuffle": True}, "has all three splits"),
        (None, {"split_names": {"holdout": "test"}}, "holdout"),
        (None, {"start": T}, "task.start"),
    ],
)
def test_bad_input_is_refused_by_name(spoil, keys, cause, well):
    file = write_well(well / "data" / "train" / "b.hdf5", 5)
    if spoil:
        spoil(file)
    with pytest.raises(UsageError, match=cause):
        Trajectories(well, **keys)


def test_cells_that_are_always_nan_are_absent_and_other_nan_is_refused():
    frames = noise(N, T, 9, 8)
    frames[..., 2, 3] = np.nan
    task = Trajectories(frames)
    assert task.description.lattice.n_valid == 71 and check_task(task) is None
    frames[:, 3, 0, 0] = np.nan
    with pytest.raises(UsageError, match="NaN or infinity"):
        Trajectories(frames)
