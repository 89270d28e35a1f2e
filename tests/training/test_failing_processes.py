"""One process fails, or is slow, and the others must neither hang nor give up."""

import time
from contextlib import nullcontext
from datetime import timedelta
from functools import partial
from pathlib import Path

import lightning
import psutil
import pytest
import torch
from commands import TINY_KEYS
from torch import distributed

import tdtrain
from tdtrain.errors import Interrupted
from tdtrain.parallel.process_group import joined
from tdtrain.processes import call_on_devices
from tdtrain.tasks import Cumsum

TWO = TINY_KEYS | {"trainer": TINY_KEYS["trainer"] | {"devices": 2}}
SMALL = {"shape": (3, 4), "n_val": 4, "n_test": 4}


@pytest.mark.parametrize(
    ("ending", "is_destroyed"),
    [(None, True), (Interrupted(15, is_agreed=True), True), (Interrupted(2), False), (KeyError(), False)],
)
def test_the_group_is_destroyed_only_at_an_end_that_all_reach(ending, is_destroyed, monkeypatch):
    """Under NCCL that is a collective."""
    calls = []
    for name in ("init_process_group", "destroy_process_group"):
        monkeypatch.setattr(distributed, name, lambda *arguments, name=name, **options: calls.append(name))
    world = {
        "RANK": "1",
        "WORLD_SIZE": "2",
        "LOCAL_WORLD_SIZE": "2",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": "1",
    }
    for name, value in world.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(type(ending)) if ending else nullcontext(), joined(torch.device("cpu")):
        if ending:
            raise ending
    assert calls == ["init_process_group", *(["destroy_process_group"] if is_destroyed else [])]


@pytest.mark.slow
def test_the_error_of_one_process_is_shown_though_the_other_hangs():
    class Fails(lightning.Callback):
        def on_train_batch_end(self, trainer, *rest):
            Path(f"pid{trainer.global_rank}").write_text(str(psutil.Process().pid))
            trainer.strategy.barrier()
            distributed.destroy_process_group = partial(time.sleep, 10**6)  # as NCCL's would
            if trainer.global_rank:
                raise ZeroDivisionError("the second one's")
            time.sleep(10**6)

    with pytest.raises(ZeroDivisionError, match="second"):
        tdtrain.train(Cumsum(**SMALL), **TWO, callbacks=[Fails()])
    assert not any(psutil.pid_exists(int(Path(f"pid{rank}").read_text())) for rank in (0, 1))


@pytest.mark.slow
def test_figures_that_take_longer_than_the_groups_time_out_still_end_in_a_result():
    class SlowToDraw(Cumsum):
        def findings(self, *arguments):
            time.sleep(4)
            return super().findings(*arguments)

    class Impatient(lightning.Callback):
        def on_test_end(self, trainer, module):
            trainer.strategy.barrier()
            distributed.distributed_c10d._set_pg_timeout(timedelta(seconds=2))

    def on_each_process():
        return tdtrain.train(SlowToDraw(**SMALL), **TWO, callbacks=[Impatient()], out="run").result["steps"]

    assert call_on_devices(on_each_process, 2, 1) == 12
