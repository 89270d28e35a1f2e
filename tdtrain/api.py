"""`train`, `compare` and `cost`. The slow imports wait until the arguments are known to be good."""

import os
import re
import signal
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tdtrain.config.candidates import COMPOSITIONS, line_up
from tdtrain.config.devices import process_count, resolve_devices
from tdtrain.config.naming import new_folder, new_run_folder
from tdtrain.config.request import Request
from tdtrain.config.schema import Config
from tdtrain.config.splitting import require_splittable
from tdtrain.distributed import DistInfo
from tdtrain.errors import Interrupted, UsageError, suggestion
from tdtrain.processes import call_on_devices, lasting_imports
from tdtrain.terminal import say

if TYPE_CHECKING:
    import pandas as pd

    from tdtrain.comparison.report import Comparison
    from tdtrain.runs.run import Run

COMPARE_KEYS = (
    "candidates",
    "seeds",
    "lrs",
    "match",
    "budget",
    "sweep",
    "test",
    "study",
    "jobs",
    "launcher",
    "slurm",
)
LIBRARY_VARIABLES = re.compile(
    "(TORCH|TRITON|CUBLAS|CUDA|KMP|PL|WANDB|HF|TF|MASTER|GLOO)|(NODE_|LOCAL_)?RANK|WORLD_SIZE"
)
_ONE_AT_A_TIME = threading.RLock()  # torch's generators belong to the whole process


def train(task: Any = None, **keys: Any) -> "Run":
    """Fit a model to a task, test it beside the task's baselines, and write a run folder.

    The keywords are the config's top-level keys, such as `model`, `mixer`, `optim`, `trainer`, `callbacks`,
    `seed` and `out`. A string names a preset, a dict sets keys, and an object is used as it is:

        train(Cumsum(), model="axial", mixer="lstm", trainer={"max_steps": 300}, out="runs/a")

    If `out` holds a run, it goes on with its own settings, and the keys that are given must agree with them.
    A larger `trainer.max_steps` extends a finished run.

    Raises:
        UsageError: a mistake in the keys or the data; `Diverged` if the loss stopped being finite.
        Interrupted: SIGTERM stopped the run, which is saved. Ctrl-C saves too, and raises KeyboardInterrupt.
    """
    with _as_found(), ExitStack() as stack:
        request = Request({"task": task} | keys)
        config = planned(request)

        with lasting_imports("torch"):
            from tdtrain.runs.digests import using
            from tdtrain.runs.folder import RunFolder
            from tdtrain.runs.resume import run_status, say_kept_settings
            from tdtrain.runs.run import Run
            from tdtrain.runs.scores import say_scores

        folder, ranks = RunFolder(config.out or new_run_folder(config.values())), DistInfo.detect()
        digests = stack.enter_context(using(config))
        config = config.changed(out=str(folder.path), trainer=resolve_devices(config.trainer, ranks))
        require_splittable(config)
        status = run_status(folder, config, digests) if ranks.rank == 0 else None
        if status in ("unfinished", "finished"):
            say_kept_settings(request, config)
        count, nodes, path = process_count(config.trainer), config.trainer.num_nodes, folder.path
        if status == "finished" and ranks.world == 1:
            say(f"{path} has finished, and is left as it is.")
        elif ranks.launcher or count * nodes == 1:
            path = _fit(config, digests)
        else:
            path = call_on_devices(partial(_fit, config, digests), count, nodes)
        run = Run(path, trust_code=True)  # its code is the caller's own, or was trusted to get here
        run._trained_with(config)
        if ranks.rank == 0 and RunFolder(path).result_file.exists():  # it may lie on another node
            say_scores(path, run.result)
        return run


def planned(request: Request, allow_missing: bool = False) -> Config:
    """The config that `train` runs, and `--cfg` shows: that of the run in `out`, or else a new one."""
    config = request.config(allow_missing=True)
    if config.out and Path(config.out, "run.json").exists():
        from tdtrain.runs.folder import RunFolder
        from tdtrain.runs.resume import continued

        if (folder := RunFolder(config.out)).has_work:
            return continued(request, folder.config()).changed(out=config.out)
    if config.init_from or getattr(config.model, "pretrained", None):
        from tdtrain.runs.transfer import new_config

        return new_config(request)
    return request.config(allow_missing=allow_missing)


def compare(
    task: Any = None,
    candidates: Any = None,
    *,
    seeds: int | None = None,
    lrs: float | list[float] | None = None,
    match: str | None = None,
    budget: dict[str, float] | None = None,
    sweep: Mapping[str, Iterable[Any]] | list[dict[str, Any]] | None = None,
    test: dict[str, Any] | None = None,
    study: str | None = None,
    jobs: int | None = None,
    launcher: str | None = None,
    slurm: dict[str, Any] | None = None,
    **keys: Any,
) -> Any:
    """Train several models on one task. Say which is best, which are tied, and which to use.

    It returns a `Comparison`, or with `sweep` a `Study`.

    Args:
        candidates: a list of `"composition/mixer"` names, classes or modules, or a dict that names them.
            A dict such as `{"model": {"name": "axial", "n_layers": 2}, "mixer": "lstm"}` is a candidate too.
        seeds: runs of each candidate at its best learning rate; 3 by default.
        lrs: the rates to search; by default `optim.lr` times 1/3, 1 and 3.
        match: what is made equal: `parameters` (the default), `flops`, `time` or `none`.
        budget: `{"parameters": N}` sizes every candidate to N; `{"seconds": S}` trains each run for S.
        sweep: a comparison for each value or combination, as in `{"task.occupancy": [1, 0.5, 0.1]}`.
            Settings that differ only in keys such as `test.shape` share their trained runs.
        test: keys of the task for the test alone, as in `{"shape": [32, 32]}`.
        study: the name of a shipped study, whose keys the given ones override.
        jobs: runs side by side; by default one for each GPU or core.
        launcher: `local`, or `slurm` with submitit's parameters in `slurm`.
        keys: those of `train`, for every candidate. If `out` holds a comparison, it goes on.
    """
    for key in keys.keys() - Config.model_fields.keys():
        if hint := suggestion(key, COMPARE_KEYS):
            raise UsageError(f"There is no key {key}.{hint}")
    own = {"candidates": candidates, "seeds": seeds, "lrs": lrs, "match": match, "budget": budget}
    keywords = {"task": task} | keys
    with _as_found():
        shared = {key: value for key, value in keywords.items() if key not in ("model", "mixer")}
        config = Request(shared).config(allow_missing=True)

        from tdtrain.comparison.session import Session, run_sessions
        from tdtrain.comparison.study import STUDY_FILE, run_study, with_preset

        keywords |= (
            own | {"jobs": jobs, "launcher": launcher, "slurm": slurm} | ({"test": test} if test else {})
        )
        if study is not None:
            sweep, keywords = with_preset(study, sweep, keywords)
        is_study, data = sweep is not None or bool(test), study or (config.datamodule or config.task).spec
        out = Path(config.out or new_folder("study" if is_study else "compare", data)).expanduser()
        if is_study or (out / STUDY_FILE).exists():
            found = run_study(out, sweep, keywords)
            _require_a_verdict(found.comparisons)
            return found
        (comparison,) = run_sessions([Session(out, keywords)], out)
    _require_a_verdict([comparison])
    return comparison


def cost(task: Any = None, candidates: Any = None, **keys: Any) -> "pd.DataFrame":
    """What a training step of each candidate would take. `candidates` are as in `compare`.

    The columns are `name`, `tokens`, `parameters`, `flops`, `tensor_memory`, `peak_memory` and `sent_bytes`,
    `step_seconds`, `extrapolated` and `fits`. They are for the fullest process, and the devices need not
    exist. The table's `attrs` describe the device, and any `left_out`.
    """
    with _as_found():
        requests = line_up(candidates, {"task": task} | keys, COMPOSITIONS)

        from tdtrain.costs.table import cost_table

        return cost_table(requests)


def _require_a_verdict(comparisons: list["Comparison"]) -> None:
    if all(comparison.verdict["best"] is None for comparison in comparisons):
        first = comparisons[0]
        lost = [f"  {row['name']}: {note}" for row in first.rows for note in row["notes"]]
        logs = f"No candidate finished. Each run's log.txt is under {first.path / 'runs'}."
        raise UsageError("\n".join([logs, *lost[:5]]))


def _fit(config: Config, digests: dict[str, str]) -> Path:
    with lasting_imports("lightning"):
        from tdtrain.training.fit import fit

    return fit(config, digests)


@contextmanager
def _as_found() -> Iterator[None]:
    """Take back the variables that libraries set on the way, and end Ctrl-C as Python does."""
    with _ONE_AT_A_TIME:
        before = dict(os.environ)
        try:
            yield
        except Interrupted as stop:
            if stop.signal == signal.SIGINT:
                raise KeyboardInterrupt(str(stop)) from None
            raise
        finally:
            for name in filter(LIBRARY_VARIABLES.match, os.environ.keys() | before.keys()):
                if name in before:
                    os.environ[name] = before[name]
                else:
                    del os.environ[name]
