"""Small files in the layouts of The Well and of PDEBench, after their own writers."""

import h5py
import numpy as np

N, T, SHAPE = 6, 7, (4, 4)


def noise(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def write_well(path, seed=0, shape=SHAPE, viscosity=0.1, flat_tensor=False):
    """With every kind of variable. x is periodic, and y has walls."""
    path.parent.mkdir(parents=True, exist_ok=True)
    fields = {
        "t0_fields/density": (noise(N, T, *shape, seed=seed), True, True, [True, True]),
        "t0_fields/depth": (noise(shape[0], 1), False, False, [True, False]),
        "t1_fields/velocity": (noise(N, T, *shape, 2, seed=seed), True, True, [True, True]),
        "t1_fields/force": (noise(N, *shape, 2, seed=seed), True, False, [True, True]),
        "t2_fields/stress": (noise(N, T, *shape, 2, 2, seed=seed), True, True, [True, True]),
        "scalars/viscosity": (np.float32(viscosity), False, False, None),
        "scalars/heating": (noise(N, seed=seed), True, False, None),
        "scalars/energy": (noise(N, T), True, True, None),
    }
    fixed = {"sample_varying": False, "time_varying": False}
    with h5py.File(path, "w") as file:
        file.attrs.update(dataset_name="test", grid_type="cartesian", n_spatial_dims=2, n_trajectories=N)
        file.attrs.update(simulation_parameters=["viscosity"], viscosity=viscosity)
        for name, length in {"time": T, "x": shape[0], "y": shape[1]}.items():
            file.create_dataset(f"dimensions/{name}", data=np.arange(length, dtype="f4") / 2).attrs.update(
                fixed
            )
        file["dimensions"].attrs["spatial_dims"] = ["x", "y"]
        for axis, length, kind in zip("xy", shape, ("periodic", "WALL"), strict=True):
            boundary = file.create_group(f"boundary_conditions/{axis}_{kind}")
            boundary.attrs.update(fixed, associated_dims=[axis], associated_fields=[], bc_type=kind)
            boundary["mask"] = np.isin(np.arange(length), [0, length - 1])
        for key, (values, by_sample, by_time, by_axis) in fields.items():
            values = values.reshape(N, T, *shape, 4) if flat_tensor and "stress" in key else values
            attributes = file.create_dataset(key, data=values).attrs
            attributes.update({"sample_varying": by_sample, "time_varying": by_time})
            attributes.update({"dim_varying": by_axis} if by_axis else {})
        for group in ("t0_fields", "t1_fields", "t2_fields", "scalars"):
            file[group].attrs["field_names"] = list(file[group])
    return path


def write_pdebench(path, layout):
    """Returns the frames as `(N, T, *shape, C)`."""
    frames = noise(N, T, *SHAPE, 4)
    with h5py.File(path, "w") as file:
        if layout == "burgers":
            frames = frames[:, :, 0, :, :1]
            file.update(
                {"tensor": frames[..., 0], "x-coordinate": np.arange(4.0), "t-coordinate": np.arange(T + 1.0)}
            )
            file.attrs["Nu"] = 0.01
        elif layout == "compressible":
            file.update(zip(("density", "pressure", "Vx", "Vy"), np.moveaxis(frames, -1, 0), strict=True))
            file.update(
                {f"{axis}-coordinate": np.arange(4.0) for axis in "xy"} | {"t-coordinate": np.arange(T + 1.0)}
            )
            file.attrs.update(eta=0.1, zeta=0.1, M=1.0)
        elif layout == "incompressible":
            frames = frames[..., :3]
            file.update(velocity=frames[..., :2], particles=frames[..., 2:], force=noise(N, *SHAPE, 2))
            file["t"] = np.tile(np.arange(T, dtype="f4"), (N, 1))
        else:
            for number, own in enumerate(frames):
                group = file.create_group(f"{number:04}")
                group.update({"data": own, "grid/t": np.arange(T, dtype="f4"), "grid/x": np.arange(4.0)})
                group.attrs["config"] = "sim: {}"
    return frames
