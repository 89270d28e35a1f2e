"""A file's axes against its own coordinates, and its values on their way out."""

import h5py
import numpy as np
import pytest
import torch
from simulations import noise, write_well

from tdtrain import UsageError
from tdtrain.tasks import Arrays, Trajectories

T, X, Y = 6, 8, 9
COORDINATES = {"t": np.arange(float(T)), "x": np.arange(float(X)), "y": np.arange(float(Y))}
FRAMES = noise(4, T, X, Y)


def pdebench(path, values, **tags):
    with h5py.File(path, "w") as file:
        file.create_dataset("density", data=values).attrs.update(tags)
        file.update({f"{name}-coordinate": own for name, own in COORDINATES.items()})
    return path


def npz(path, values):
    np.savez(path := path.with_suffix(".npz"), density=values, **COORDINATES)
    return path


def no_change(x, _):
    return torch.zeros_like(x[..., :1])


@pytest.mark.parametrize("write", [pdebench, npz])
def test_a_file_of_one_trajectory_is_known_by_its_coordinates(write, tmp_path):
    files = [write(tmp_path / f"{number}.h5", frames) for number, frames in enumerate(FRAMES)]
    task = Trajectories(tmp_path, context=1)
    np.testing.assert_array_equal(task.batch("test", torch.arange(T - 1)).y[..., 0], FRAMES[-1, 1:])
    ahead = Trajectories.predict_data(task.description, {"rollout": 2}, no_change, files[0])["density"]
    np.testing.assert_array_equal(ahead, FRAMES[0, [-1, -1]])
    with pytest.raises(UsageError, match="whole trajectories"):
        Trajectories(files[0])


def test_a_group_without_channels_keeps_its_last_axis(tmp_path):
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        for number, frames in enumerate(FRAMES):
            file.create_group(str(number)).update(
                {"data": frames} | {f"grid/{k}": v for k, v in COORDINATES.items()}
            )
    assert Trajectories(path).description.lattice.shape == (X, Y)


@pytest.mark.parametrize(
    ("write", "values"),
    [
        (pdebench, FRAMES.swapaxes(0, 1)),
        (pdebench, FRAMES.swapaxes(2, 3)),
        (pdebench, np.moveaxis(FRAMES, 1, -1)),
        (npz, FRAMES.swapaxes(0, 1)),
        (npz, np.moveaxis(FRAMES, 1, -1)),
    ],
)
def test_dimensions_in_another_order_than_the_coordinates_are_refused(write, values, tmp_path):
    with pytest.raises(UsageError, match="own coordinates, which have"):
        Trajectories(write(tmp_path / "a.h5", values), context=1)


def test_a_field_of_the_well_must_lie_on_its_dimensions(tmp_path):
    with h5py.File(write_well(path := tmp_path / "a.h5", shape=(4, 5)), "a") as file:
        file["dimensions"].attrs["spatial_dims"] = ["y", "x"]
    with pytest.raises(UsageError, match=r"density.*has shape"):
        Trajectories(path)


def test_a_rollout_of_packed_values_with_an_offset_keeps_their_detail(tmp_path):
    stored = (100 * FRAMES).astype(np.int16)
    path = pdebench(tmp_path / "a.h5", stored, scale_factor=0.01, add_offset=1e9)
    Trajectories.predict_file(
        Trajectories(path).description, {"rollout": 1}, no_change, path, tmp_path / "b.h5"
    )
    with h5py.File(tmp_path / "b.h5") as file:
        np.testing.assert_array_equal(file["density"][:, 0], stored[:, -1] * 0.01 + 1e9)
        assert not file["density"].attrs


def test_a_complex_field_is_refused_until_it_is_left_out(tmp_path):
    np.savez(path := tmp_path / "a.npz", density=FRAMES, psi=1j * FRAMES)
    with pytest.raises(UsageError, match=r"psi in .* holds complex"):
        Trajectories(path)
    assert Trajectories(path, ignore=["psi"]).description.d_output == 1


def test_pdebenchs_darcy_flow_is_for_arrays(tmp_path):
    with h5py.File(path := tmp_path / "darcy.hdf5", "w") as file:
        file.update({"nu": FRAMES[:, 0], "tensor": FRAMES[:, 1:2]})
        file.update({f"{name}-coordinate": COORDINATES[name] for name in "xy"})
    with pytest.raises(UsageError, match="task=arrays"):
        Trajectories(path)
    x, y, *_ = Arrays(path).batch("test", torch.tensor([0]))
    np.testing.assert_array_equal(torch.cat([x, y])[..., 0], FRAMES[-1, :2])
