"""No key is accepted and then ignored: another value changes the run, or is refused, or gets a note.

Every key of every preset is walked over, so a new one fails here until it has another value below.
"""

import inspect
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace

import lightning
import pytest
import torch

import tdtrain
from tdtrain.config import presets
from tdtrain.config.keys import RIVALS, flatten, merge, unflatten
from tdtrain.config.request import Request
from tdtrain.data.task import Findings, Task
from tdtrain.training.trainer import build_trainer

pytestmark = pytest.mark.usefixtures("no_figures")

BASE = {
    "task": {"name": "diffusion", "shape": [3, 4], "frames": 2, "rollout": 1, "n_val": 4, "n_test": 4},
    "model": {"name": "axial", "d_model": 8},
    "trainer": {"max_steps": 4, "val_check_interval": 4},
    "batch_size": 4,
}
OTHER = {
    **{
        "model.d_model": 4,
        "model.n_layers": 3,
        "model.n_heads": 2,
        "model.mlp_ratio": 1,
        "model.dropout": 0.5,
        "model.norm": "rms",
        "model.mlp": "swiglu",
        "model.drop_path": 0.5,
        "model.stages": [2, 1],
        "model.time_patch": 2,
        "model.d_condition": 2,
    },
    **{"model.patch": 2, "model.positions": "sincos", "model.pool": "cls", "model.causal": False},
    **{
        "model.order": ["column", "row", "time"],
        "model.directions": "forward",
        "model.mixers": {"time": "gru"},
    },
    **{
        "model.freeze": True,
        "model.composition": "kernel",
        "model.join_time": False,
        "model.window": 2,
        "model.scan": "snake",
        "model.kernel": "per_line",
    },
    **{
        "model.gate": "linear",
        "model.qk_norm": True,
        "model.identity": False,
        "model.pretrained": "./nowhere",
    },
    **{
        "model.overlap": 1,
        "model.d_cell": 2,
        "model.position_scale": 0.5,
        "model.modes": 1,
        "model.levels": 1,
        "model.growth": 1,
    },
    **{"mixer.kernel_size": 2, "mixer.levels": 1, "mixer.expand": 3, "mixer.taps": 1, "mixer.d_state": 4},
    **{"mixer.d_head": 4, "mixer.d_conv": 2},
    **{"optim.lr": 0.1, "optim.weight_decay": 0.9, "optim.betas": [0.5, 0.5], "optim.warmup": 0.5},
    **{"optim.ema": 0.5, "optim.state_space_lr": 0.1, "optim.pretrained_scale": 0.5, "optim.adamw_scale": 2},
    **{
        "seed": 1,
        "batch_size": 3,
        "standardize": False,
        "init_from": "nowhere",
        "early_stopping.patience": 0,
    },
    **{"trainer.max_steps": 3, "trainer.accumulate_grad_batches": 2, "trainer.gradient_clip_val": 1e-3},
    **{"trainer.val_check_interval": 2, "trainer.log_every_n_steps": 1, "trainer.precision": "64"},
    **{"trainer.num_nodes": 2},
}
SHOWN_BY = {
    # These must leave the result as it is, or need other hardware. Each names a test of what it does do.
    "out": "the_run_folder_is_hydras_and_out_wins",
    "compile": "a_run_compiled_by_inductor_equals_an_eager_one",
    "unseen_by": "all_candidates_share_a_test_split_that_no_start_has_seen",
    "check_memory": "keys_that_leave_the_result_alone_do_their_job",
    "num_workers": "keys_that_leave_the_result_alone_do_their_job",
    "checkpoint.every_n_steps": "keys_that_leave_the_result_alone_do_their_job",
    "model.checkpoint": "keys_that_leave_the_result_alone_do_their_job",
    "model.chunk": "keys_that_leave_the_result_alone_do_their_job",
    "model.other_shape": "a_run_takes_a_larger_lattice_for_one_unless_told_otherwise",
    "model.regrid": "a_regridded_run_predicts_a_finer_grid_through_its_own",
    "trainer.tf32": "keys_that_leave_the_result_alone_do_their_job",
    "trainer.enable_progress_bar": "keys_that_leave_the_result_alone_do_their_job",
    "trainer.strategy": "keys_that_leave_the_result_alone_do_their_job",
    "trainer.accelerator": "a_card_trains_as_the_cpu_does_and_the_run_loads_on_both",
    "trainer.lattice_parallel": "splits_and_shards_train_as_one_process_does",
    "monitor": "the_monitor_picks_the_best_weights",
    "keep_weights": "the_last_weights_are_kept_on_request_though_earlier_ones_were_better",
    "monitor_mode": "the_monitor_picks_the_best_weights",
    "logger.job_type": "a_studys_runs_are_labelled_and_one_command_syncs_them_all",
    "logger.config": "a_studys_runs_are_labelled_and_one_command_syncs_them_all",
    "trainer.devices": "several_processes_train_as_one_does",
    "scheduler.fit_time": "the_schedule_is_fitted_to_a_time_limit",
    "trust_code": "a_stored_target_runs_only_if_it_is_given_again_or_trusted",
    **{
        f"logger.{key}": "config_curves_figures_scores_and_weights_are_logged"
        for key in ("project", "entity", "group", "name", "tags", "offline", "log_model")
    },
}
GROUPS = ("model", "mixer", "optim", "scheduler", "logger")


def keys_of_presets():
    """Each key once, with a preset that has it."""
    found = dict.fromkeys(flatten(presets.defaults({"task": None, "model": None})))
    for group in GROUPS:
        for name in presets.choices(group):
            for key in flatten(presets.preset(group, name)):
                found[key, name] = (group, name)
    pairs = [(key if isinstance(key, str) else key[0], preset) for key, preset in found.items()]
    return [
        (key, preset)
        for key, preset in pairs
        if key not in {"logger.kind", *(f"{g}.name" for g in GROUPS[:-1])}
    ]


def outcome(keys):
    """The weights and the curve, or the refusal."""
    with TemporaryDirectory() as folder:
        try:
            run = tdtrain.train(**keys, out=folder)
        except tdtrain.UsageError as error:
            assert "Did you mean" not in str(error)
            return str(error)
        curve = run.history.drop(columns="samples_per_second").to_csv()
        return (run.path / "model.safetensors").read_bytes(), curve


def with_preset(preset):
    keys = merge(BASE, {preset[0]: {"name": preset[1]}} if preset else {})
    timeless = {"task": {"name": "cumsum", "n_val": 4, "n_test": 4}}
    return keys | timeless if preset and preset[1] in RIVALS else keys


@cache
def usual_outcome(preset):
    found = outcome(with_preset(preset))
    assert not isinstance(found, str), found
    return found


@pytest.fixture(autouse=True)
def no_findings(monkeypatch):
    monkeypatch.setattr("tdtrain.training.results.curves_figure", lambda *arguments: None)
    monkeypatch.setattr(Task, "findings", lambda *arguments: Findings())


@pytest.mark.parametrize(("key", "preset"), keys_of_presets(), ids=str)
@pytest.mark.slow
def test_a_key_has_an_effect(key, preset, caplog):
    if key in SHOWN_BY:
        tests = "".join(file.read_text() for file in Path(__file__).parent.parent.rglob("test_*.py"))
        assert f"def test_{SHOWN_BY[key]}(" in tests
        return
    other = "axial" if (key, preset) == ("model.composition", ("model", "kernel")) else OTHER[key]
    changed = outcome(merge(with_preset(preset), unflatten({key: other})))
    assert changed != usual_outcome(preset) or f"{key} has no effect" in caplog.text


def test_the_walk_finds_a_key_that_is_ignored(monkeypatch):
    usual = usual_outcome(None)
    assert outcome(with_preset(None)) == usual  # so the same keys give the same outcome
    monkeypatch.setattr("tdtrain.ops.blocks.F.dropout", lambda x, *arguments: x)
    assert outcome(merge(BASE, {"model": {"dropout": 0.5}})) == usual


def test_keys_that_leave_the_result_alone_do_their_job(monkeypatch, caplog):
    seen = {}

    class Watch(lightning.Callback):
        def on_train_end(self, trainer, module):
            stack = module.model.model.stack
            seen["model"] = stack.checkpoint, stack.branches[0].op.chunk
            seen["loader"] = trainer.train_dataloader.num_workers
            seen["tf32"] = torch.backends.cuda.matmul.fp32_precision == "tf32"
            seen["bar"] = trainer.progress_bar_callback is not None

        def on_save_checkpoint(self, trainer, module, checkpoint):
            seen.setdefault("saved", []).append(trainer.global_step)

    monkeypatch.setattr("tdtrain.training.build.check_memory", lambda *arguments: seen.update(estimated=True))
    outcome(BASE | {"callbacks": [Watch()]})
    assert seen == {
        "model": (None, None),
        "loader": 0,
        "tf32": False,
        "bar": True,
        "saved": [4],
        "estimated": True,
    }
    seen.clear()
    keys = {"model.checkpoint": True, "model.chunk": 50, "num_workers": 1, "check_memory": False}
    keys |= {"trainer.tf32": True, "trainer.enable_progress_bar": False, "checkpoint.every_n_steps": 2}
    outcome(merge(BASE, unflatten(keys)) | {"callbacks": [Watch()]})
    assert seen == {"model": (True, 50), "loader": 1, "tf32": True, "bar": False, "saved": [2, 4]}
    assert torch.backends.cuda.matmul.fp32_precision != "tf32"

    for name, value in {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}.items():
        monkeypatch.setenv(name, value)
    trainer = {"accelerator": "cpu", "devices": 2, "strategy": "ddp_find_unused_parameters_true"}
    strategy = build_trainer(Request({"trainer": trainer}).config(), [], []).strategy
    assert strategy._ddp_kwargs["find_unused_parameters"]


def test_each_other_argument_of_lightnings_trainer_reaches_it_or_is_refused(monkeypatch):
    arguments = inspect.signature(lightning.Trainer).parameters
    given = {}

    def trainer(**options):
        given.update(options)
        return SimpleNamespace(profiler=SimpleNamespace(filename="given"))

    trainer.__signature__ = inspect.signature(lightning.Trainer)
    monkeypatch.setattr("tdtrain.training.trainer.Trainer", trainer)
    declared = presets.defaults({})["trainer"].keys() | {
        "callbacks",
        "logger",
        "plugins",
        "enable_checkpointing",
    }
    for key in arguments.keys() - declared:
        build_trainer(Request({"trainer": {key: 7}}).config(), [], [])
        assert given[key] == ({"seconds": 7} if key == "max_time" else 7)
    with pytest.raises(tdtrain.UsageError, match="max_epochs"):
        build_trainer(Request({"trainer": {"max_epoch": 1}}).config(), [], [])
