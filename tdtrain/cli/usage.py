"""`--help`. It reads the config files as text, and imports torch only for the keys of a task."""

import textwrap
from importlib import import_module

from tdtrain.config.meanings import by_meaning, meanings, own_keys
from tdtrain.config.presets import GROUPS, choices

OF_A_RUN = (
    "  task.KEY=VALUE    how to read or score this data; add task=NAME to --help for a task's keys\n"
    "  device=auto       cpu, cuda or cuda:N; auto takes a GPU if there is one\n"
    "  model.other_shape=larger|finer   what a lattice of another size means; by default the task says\n"
    "  trainer.lattice_parallel=N       split each sample over N processes\n"
    "  trust_code=true   load the code that a run from elsewhere has stored\n"
    "  overwrite=true    replace an output that tdtrain did not write"
)

COMMANDS = {
    "train": (
        "Fit, test and write a run folder.",
        "model=flatten task=cumsum [mixer=lstm] [KEY=VALUE ...] [out=DIR]\n\n"
        "  The same command with the same out= resumes. Name your own part as model=package.Class,\n"
        "  as mixer=file.py:Class, or by its _target_.\n"
        "  -m, --multirun    sweep over comma-separated values, as in seed=0,1,2\n"
        "  --help task=NAME  list that task's keys\n"
        "  --cfg             print every key and its value, and stop\n"
        "  --config-dir DIR  also look for config groups in DIR\n"
        "  --hydra-help      Hydra's other flags",
    ),
    "evaluate": (
        "Score a finished run again, also on other data.",
        "run=DIR [output=FILE] [KEY=VALUE ...]\n\n"
        "  run=DIR           the folder of a finished run\n"
        "  output=FILE       the scores as .json; for a forecast, a backtest as a table or .nc\n"
        "  task.path=FILE    other data; for samples, task.test_path=FILE scores all of them\n"
        "  trainer.devices=N share the samples among N processes\n" + OF_A_RUN,
    ),
    "predict": (
        "Predict for new data, with your own labels.",
        "run=DIR input=PATH output=PATH [KEY=VALUE ...]\n\n"
        "  run=DIR           the folder of a finished run\n"
        "  input=PATH        new data, of the kind that the run was trained on\n"
        "  output=PATH       by task:\n"
        "      table           the next steps, as .csv, .xlsx or .parquet\n"
        "      grid            the next steps, as .nc\n"
        "      impute          the input with its gaps filled; task.mark=true marks the fills\n"
        "      arrays          y, as .npz or .npy; one y for each sample also as .csv\n"
        "      images          a label for each image, as .csv\n"
        "      segmentation    a folder of masks\n"
        "      trajectories    the next task.rollout frames, in the input's layout\n" + OF_A_RUN,
    ),
    "export": (
        "Write a torch.export program or an ONNX file, which runs without tdtrain.",
        "run=DIR output=FILE.pt2|FILE.onnx [mask=true] [trust_code=true] [overwrite=true]",
    ),
    "compare": (
        "Compare compositions and mixers fairly, with a verdict.",
        "task=NAME [candidates=[flatten/attention,axial/lstm]] [seeds=3] [KEY=VALUE ...] [out=DIR]\n\n"
        "  The same command with the same out= resumes. Keys of train apply to every candidate.\n"
        "  lrs=[A,B,C]       the learning rates to search; by default optim.lr times 1/3, 1 and 3\n"
        "  match=parameters  what is made equal: parameters, flops, time or none\n"
        "  budget.parameters=N, budget.seconds=S   the size of each candidate; the time of each run\n"
        "  -m KEY=a,b,c      a study: a comparison for each value, and a report over all\n"
        "  -m test.shape=[8,8],[32,32]   train once, and test with each value of that key of the task\n"
        "  study=NAME        a shipped study\n"
        "  jobs=N            runs side by side; by default one for each GPU or core\n"
        "  launcher=slurm    submit each run, with slurm.partition=..., slurm.time=MINUTES, ...",
    ),
    "cost": (
        "Estimate each composition's size, memory and speed, before training.",
        "task=NAME [task.shape=[32,32,32]] [task.occupancy=0.4] [candidates=[...]] [output=FILE.json]",
    ),
    "receptive-field": (
        "Draw which cells a trained model reads for one cell.",
        "run=DIR [cell=[3,4]] [output=FILE.png] [trust_code=true]",
    ),
    "doctor": (
        "Check this machine's devices, processes, files and W&B, for a bug report.",
        "[out=outputs] [seconds=110]\n\n"
        "  out=DIR    try locking and renaming on the filesystem of DIR\n"
        "  seconds=N  a check that has not ended by then has failed",
    ),
}


def usage(command: str | None, task: str | None = None) -> str:
    if command is None:
        lines = [
            "usage: tdtrain COMMAND [KEY=VALUE ...]",
            "",
            *_listing({k: v[0] for k, v in COMMANDS.items()}),
        ]
    else:
        summary, arguments = COMMANDS[command]
        lines = [summary, "", f"usage: tdtrain {command} {arguments}"]
    if task in choices("task"):
        lines += ["", f"task={task}: {choices('task')[task]}", "", *_task_keys(task)]
    elif command in (None, "train", "compare", "cost"):
        for group in (*GROUPS, "study") if command == "compare" else GROUPS:
            lines += ["", f"{group}=", *_listing(choices(group))]
    return "\n".join(lines)


def _task_keys(task: str) -> list[str]:
    described, lines = meanings(getattr(import_module("tdtrain.tasks"), task.capitalize())), []
    for keys, meaning in by_meaning(own_keys("task", task), described):
        lines.append("  " + " ".join(f"task.{key}={default}" for key, default in keys.items()))
        lines += textwrap.wrap(
            meaning.replace("`", ""), 100, initial_indent=" " * 6, subsequent_indent=" " * 6
        )
    return lines


def _listing(entries: dict[str, str]) -> list[str]:
    return [f"  {name:<16} {text}" for name, text in entries.items()]
