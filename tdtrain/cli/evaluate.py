"""`tdtrain evaluate`."""

from pathlib import Path
from typing import Any

from tdtrain.cli.config import absolute_paths
from tdtrain.cli.overrides import own_keys
from tdtrain.cli.stored import StoredRun
from tdtrain.errors import UsageError, require_count
from tdtrain.files import write_json
from tdtrain.training.display import say, show_facts, show_scores
from tdtrain.training.folder import FORMAT
from tdtrain.training.provenance import fingerprints
from tdtrain.training.scoring import Scorer, predicting


def main(arguments: list[str]) -> None:
    optional = {"output": None, "batch_size": None, "device": "auto", "trust_code": False}
    keys = own_keys(arguments, ["run"], optional, prefix="task.")
    run = StoredRun(keys)
    changes = absolute_paths({key.removeprefix("task."): value for key, value in keys.items() if "." in key})
    kind, options = run.task(changes)
    files = [str(options[key]) for key in ("path", "test_path") if options.get(key)]
    output = keys["output"] and run.output(keys["output"], *files)
    if "test_path" in options and "test_path" not in changes and _is_new_data(run, changes):
        # All of a file that the run never saw is fair to test on.
        options |= {"test_path": options["path"], "path": run.config["task"]["path"]}
    if "test_path" in options and not options["test_path"]:
        _require_same_split(run, changes)
    task, trained = kind.for_evaluation(run.description, **options), run.description
    given = task.description
    if (given.d_input, given.d_output, given.pooled) != (trained.d_input, trained.d_output, trained.pooled):
        raise UsageError(
            f"The run maps {trained.d_input} channels to {trained.d_output}, "
            f"and this data needs {given.d_input} to {given.d_output}."
        )
    batch_size = keys["batch_size"] or run.config["batch_size"]
    require_count("batch_size", batch_size)
    predict = predicting(run.model(given.lattice), task.objective)
    show_facts({"lattice": str(given.lattice), "samples": f"{task.size('test'):,} test"})
    scores = Scorer(task, "test", batch_size).score({"model": predict} | task.baselines())
    test = scores.pop("model").metrics | task.findings(predict, batch_size).test_metrics
    show_scores(test, {name: score.metrics for name, score in scores.items()})
    if output:
        baselines = {name: {"test": score.metrics} for name, score in scores.items()}
        write_json(output, {"format": FORMAT, "test": test, "baselines": baselines})
        say(f"Wrote {output}")


def _require_same_split(run: StoredRun, changes: dict[str, Any]) -> None:
    for key in {"split", "seed"} & changes.keys():
        if changes[key] != run.config["task"].get(key):
            raise UsageError(
                f"task.{key} would cut the samples anew, and so test on some that the run was trained on. "
                "To score other data, give task.test_path."
            )


def _is_new_data(run: StoredRun, changes: dict[str, Any]) -> bool:
    if not changes.get("path") or not Path(changes["path"]).exists():
        return False
    return fingerprints({"task.path": changes["path"]})["task.path"] != run.folder.record()["digests"].get(
        "task.path"
    )
