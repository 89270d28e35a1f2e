import gc
import os

import pytest

# Before torch is imported: bit-identical results need the same number of threads in every process.
os.environ |= {
    "OMP_NUM_THREADS": "1",
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
    "HF_HUB_OFFLINE": "1",
}
gc.set_threshold(50_000)  # as the command line does


@pytest.fixture(autouse=True, scope="session")
def caches_of_our_own(tmp_path_factory):
    for name in ("HF_DATASETS_CACHE", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        os.environ[name] = str(tmp_path_factory.mktemp(name.lower()))


@pytest.fixture
def refused(capsys):
    """Run a command that a user got wrong, and return its message."""
    from tdtrain.cli.main import main

    def run(*arguments):
        capsys.readouterr()
        status = main([str(argument) for argument in arguments])
        message = capsys.readouterr().err
        assert status in (1, 2, 3)
        assert "Traceback" not in message
        assert 0 < len(message.splitlines()) <= 8
        return message

    return run


@pytest.fixture
def stop_at(monkeypatch):
    """Make the next training in this process send itself SIGTERM during a step."""
    import signal

    from tdtrain.training.learner import Learner

    def arm(step):
        original = Learner.training_step

        def signalling(self, *arguments):
            if self.global_step + 1 == step:
                monkeypatch.setattr(Learner, "training_step", original)
                signal.raise_signal(signal.SIGTERM)
            return original(self, *arguments)

        monkeypatch.setattr(Learner, "training_step", signalling)

    return arm
