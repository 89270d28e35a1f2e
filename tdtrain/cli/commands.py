"""The commands other than `train`. Each imports what it needs, once its arguments are known to be good."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tdtrain import api
from tdtrain.cli.keywords import keywords_of
from tdtrain.cli.overrides import own_keys
from tdtrain.config.devices import PLACEMENT_KEYS
from tdtrain.errors import require_count
from tdtrain.files import output_file, write_json
from tdtrain.terminal import duration, markdown_table, say, say_facts, table_text, warn

if TYPE_CHECKING:
    from tdtrain.comparison.report import Comparison
    from tdtrain.runs.run import Run

OF_RUNS = {"trust_code": False, "overwrite": False}
OF_MODELS = {"device": "auto", "model.other_shape": None}
OF_PROCESSES = dict.fromkeys(f"trainer.{key}" for key in PLACEMENT_KEYS)
COST_FORMAT = 1


def evaluate(arguments: list[str]) -> None:
    from tdtrain.runs.scores import scores_text

    keys = _keys_to_run(arguments, ["run"], {"output": None, "batch_size": None})
    options = {key: keys[key] for key in ("output", "batch_size", "overwrite", "trainer")} | keys["model"]
    say(scores_text(_run(keys).evaluate(**options, **keys.get("task", {}))))
    if keys["output"]:
        say(f"Wrote {keys['output']}")


def predict(arguments: list[str]) -> None:
    keys = _keys_to_run(arguments, ["run", "input", "output"], {})
    options = {key: keys[key] for key in ("overwrite", "trainer")} | keys["model"]
    _run(keys).predict(keys["input"], keys["output"], **options, **keys.get("task", {}))


def export(arguments: list[str]) -> None:
    keys = own_keys(arguments, ["run", "output"], OF_RUNS | {"mask": None})
    _run(keys).export(keys["output"], mask=keys["mask"], overwrite=keys["overwrite"])


def receptive_field(arguments: list[str]) -> None:
    keys = own_keys(arguments, ["run"], OF_RUNS | {"cell": None, "output": "receptive_field.png"})
    _run(keys).receptive_field(keys["cell"], keys["output"], overwrite=keys["overwrite"])


def compare(arguments: list[str]) -> None:
    found = api.compare(**keywords_of("compare", arguments))

    from tdtrain.comparison import tables
    from tdtrain.comparison.study_report import Study

    if isinstance(found, Study):
        for setting, comparison in zip(found.settings, found.comparisons, strict=True):
            say(f"\n{tables.label(setting)}")
            _say_comparison(comparison)
        say("\n".join(found.lead_changes) or "The lead does not change hands.")
        for law in found.slopes.itertuples():
            within = f"With {law.setting}, the" if law.setting else "The"
            say(f"{within} error of {law.candidate} has the slope {law.slope:.2f} against {law.against}.")
    else:
        _say_comparison(found)
        for name, run, command in tables.commands(found.result):
            say(f"To train {name} as in {run}:\n  {command}")
    say(f"Report: {found.path / 'report.html'}")


def cost(arguments: list[str]) -> None:
    keywords = keywords_of("cost", arguments)
    output, overwrite = keywords.pop("output", None), keywords.pop("overwrite", False)
    table = api.cost(**keywords)

    from tdtrain.costs.memory import in_bytes, with_prefix

    about, rows = table.attrs, table.to_dict("records")
    device = f"{about['device_name']}, {about['precision']}, {in_bytes(about['free_memory'])} free"
    parts, are_several = about["lattice_parallel"], about["processes"] > 1
    batch = f"{about['batch_size']} on each " + (f"group of {parts} devices" if parts > 1 else "device")
    say_facts({"lattice": about["lattice"], "batch": batch, "device": device})
    lines = []
    for row in rows:
        seconds = row["step_seconds"]
        estimates = [
            with_prefix(row["flops"]),
            in_bytes(row["tensor_memory"]),
            in_bytes(row["peak_memory"]),
            *[in_bytes(row["sent_bytes"])] * are_several,
            duration(seconds),
        ]
        estimates.append(duration(seconds * about["max_steps"]) if about["max_steps"] >= 0 else "-")
        marked = [f"~{cell}" if row["extrapolated"] and cell != "-" else cell for cell in estimates]
        lines.append(
            [
                row["name"],
                f"{row['tokens']:,}",
                f"{row['parameters']:,}",
                *marked,
                "" if row["fits"] else "too large",
            ]
        )
    sizes = ["tokens", "parameters", "FLOPs", "tensors", "peak memory", *["sent"] * are_several]
    say(table_text(["", *sizes, "step", "run", ""], lines))
    for name, reason in about["left_out"].items():
        warn(f"{name} is left out. {reason}")
    say("Tokens are per sample, and FLOPs per step. ~ marks what is extrapolated from a smaller probe.")
    if are_several:
        say(
            f"The figures are for the fullest of {about['processes']} processes. Times leave out the traffic."
        )
    if base := about["base_memory"]:
        say(f"Peak memory is the whole process's, of which {in_bytes(base)} is Python, libraries and data.")
    for name, split in about["least_splits"].items():
        warn(f"{name} would fit on {split}")
    if not table["fits"].all():
        warn("For less memory, try model.patch=4, a smaller batch_size or model.checkpoint=true.")
    if output:
        inputs = [
            Path(value).expanduser() for value in keywords.get("task", {}).values() if isinstance(value, str)
        ]
        with output_file(target := Path(output).expanduser(), inputs, overwrite):
            write_json(target, {"format": COST_FORMAT, "device": about["device"], "rows": rows})
        say(f"Wrote {output}")


def doctor(arguments: list[str]) -> int:
    from tdtrain.doctor.checkup import checkup

    keys = own_keys(arguments, [], {"out": "outputs", "seconds": 110})
    require_count("seconds", keys["seconds"])
    say(f"Checking, for at most {keys['seconds']} s.")
    findings = checkup(Path(str(keys["out"])).expanduser(), keys["seconds"])
    say(markdown_table(["check", "result", "detail"], findings))
    failed = [finding.check for finding in findings if finding.result == "FAILED"]
    say(f"FAILED: {'; '.join(failed)}." if failed else "All checks passed.")
    return int(bool(failed))


def _say_comparison(comparison: "Comparison") -> None:
    from tdtrain.comparison import tables

    say(table_text(*tables.grid(comparison.result)))
    say(tables.method(comparison.result))
    for names, note in tables.notes(comparison.result):
        warn(f"{names}: {note}")
    say(f"\n{comparison.verdict['sentence']}\n{comparison.verdict['recommendation']}\n")


def _keys_to_run(arguments: list[str], required: list[str], optional: dict[str, Any]) -> dict[str, Any]:
    """Those of a command that runs a finished model."""
    arguments = [re.sub("^trainer=", "trainer.name=", argument) for argument in arguments]
    keys = own_keys(arguments, required, OF_RUNS | optional | OF_MODELS | OF_PROCESSES, "task")
    return keys | {"trainer": {key: value for key, value in keys["trainer"].items() if value is not None}}


def _run(keys: dict[str, Any]) -> "Run":
    from tdtrain.runs.run import Run

    return Run(keys["run"], device=str(keys.get("device", "cpu")), trust_code=keys["trust_code"])
