import gc
import os
import pickle
from contextlib import nullcontext

import hypothesis
import pytest

# Before torch is imported: bit-identical results need the same number of threads in every process.
os.environ |= {
    "OMP_NUM_THREADS": "1",
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
    "HF_HUB_OFFLINE": "1",
    "CUBLAS_WORKSPACE_CONFIG": ":4096:8",  # for deterministic runs, after others have started cuBLAS
}
gc.set_threshold(50_000)  # as the command line does

# No test may depend on the machine's speed.
hypothesis.settings.register_profile(
    "untimed", deadline=None, derandomize=True, suppress_health_check=[hypothesis.HealthCheck.too_slow]
)
hypothesis.settings.load_profile("untimed")


@pytest.fixture(autouse=True, scope="session")
def caches_of_our_own(tmp_path_factory):
    """But for the compiled kernels, which are named after their source and slow to build."""
    from tdtrain.files import cache_folder

    kernels = cache_folder("kernels")
    kernels.mkdir(parents=True, exist_ok=True)
    for name in (
        "HF_DATASETS_CACHE",
        "WANDB_CACHE_DIR",
        "WANDB_CONFIG_DIR",
        "WANDB_DATA_DIR",
        "XDG_CACHE_HOME",
    ):
        os.environ[name] = str(tmp_path_factory.mktemp(name.lower()))
    cache_folder("kernels").parent.mkdir()
    cache_folder("kernels").symlink_to(kernels)


@pytest.fixture(autouse=True, scope="session")
def warm_workers():
    from warm import WarmPopen

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tdtrain.processes.Popen", WarmPopen)
        yield


@pytest.fixture(autouse=True, scope="session")
def presets_parsed_once():
    """Hydra parses each preset several times for one command, which is a tenth of the tests' time."""
    from hydra._internal.core_plugins.importlib_resources_config_source import (
        ImportlibResourcesConfigSource as Source,
    )

    load, kept = Source.load_config, {}

    def load_once(source, config_path):
        key = source.provider, source.path, config_path
        if key not in kept:
            kept[key] = pickle.dumps(load(source, config_path))
        return pickle.loads(kept[key])

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Source, "load_config", load_once)
        yield


@pytest.fixture(autouse=True)
def cards(request):
    """A test that is marked `gpu` runs on the machine's cards, or on emulated ones if it has none."""
    if not (marker := request.node.get_closest_marker("gpu")):
        yield
        return
    import torch
    from emulation import emulated_cards

    needed, real = marker.kwargs.get("cards", 1), torch.cuda.device_count()
    if 0 < real < needed:
        pytest.skip(f"needs {needed} GPUs")
    with nullcontext() if real else emulated_cards(needed):
        yield


@pytest.fixture
def no_figures(monkeypatch):
    """Drawing would take most of a tiny run's time."""
    monkeypatch.setattr("tdtrain.training.results.save_figure", lambda figure, path: None)


@pytest.fixture
def refused(capsys):
    """Run a command that must fail with `status`, by default that of a mistake. Returns its message."""
    from tdtrain.cli.main import main

    def run(*arguments, status=2):
        capsys.readouterr()
        returned = main([str(argument) for argument in arguments])
        message = capsys.readouterr().err
        assert returned == status, message
        assert "Traceback" not in message
        assert 0 < len(message.splitlines()) <= 8
        return message

    return run


@pytest.fixture
def stop_at(monkeypatch):
    """Make the next training in this process send itself SIGTERM during a step."""
    import signal

    from tdtrain import LatticeModule

    def arm(step):
        original = LatticeModule.training_step

        def signalling(self, *arguments):
            if self.global_step + 1 == step:
                monkeypatch.setattr(LatticeModule, "training_step", original)
                signal.raise_signal(signal.SIGTERM)
            return original(self, *arguments)

        monkeypatch.setattr(LatticeModule, "training_step", signalling)

    return arm


@pytest.fixture
def frame():
    import numpy as np
    import pandas as pd

    months = pd.date_range("2010-01-01", periods=144, freq="MS")
    stores = pd.MultiIndex.from_product([months, ["north", "south"]], names=["month", "store"])
    units = 100 + 10 * np.sin(np.arange(288) / 4) + np.random.default_rng(0).normal(size=288)
    return stores.to_frame(index=False).assign(units=units)


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
