"""`--help`. It reads the config files as text, so it needs neither Hydra nor torch."""

from tdtrain.config.presets import GROUPS, choices

COMMANDS = {
    "train": (
        "Fit, test and write a run folder.",
        "model=flatten task=cumsum [mixer=lstm] [KEY=VALUE ...] [out=DIR]\n\n"
        "  The same command with the same out= resumes. Name your own part as model=package.Class,\n"
        "  as mixer=file.py:Class, or by its _target_.\n"
        "  -m, --multirun    sweep over comma-separated values, as in seed=0,1,2\n"
        "  --cfg             print every key and its value, and stop\n"
        "  --config-dir DIR  also look for config groups in DIR\n"
        "  --hydra-help      Hydra's other flags",
    ),
    "evaluate": (
        "Score a finished run again, also on other data.",
        "run=DIR [task.KEY=VALUE ...] [model.other_shape=larger|finer] [output=FILE.json] [device=auto] "
        "[trainer.lattice_parallel=N] [trainer.devices=N] [trust_code=true] [overwrite=true]",
    ),
    "predict": (
        "Predict for new data, with your own labels.",
        "run=DIR input=FILE output=FILE [model.other_shape=larger|finer] [device=auto] "
        "[trainer.lattice_parallel=N] [trust_code=true] [overwrite=true]",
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


def usage(command: str | None) -> str:
    if command is None:
        lines = [
            "usage: tdtrain COMMAND [KEY=VALUE ...]",
            "",
            *_listing({k: v[0] for k, v in COMMANDS.items()}),
        ]
    else:
        summary, arguments = COMMANDS[command]
        lines = [summary, "", f"usage: tdtrain {command} {arguments}"]
    if command in (None, "train", "compare", "cost"):
        for group in (*GROUPS, "study") if command == "compare" else GROUPS:
            lines += ["", f"{group}=", *_listing(choices(group))]
    return "\n".join(lines)


def _listing(entries: dict[str, str]) -> list[str]:
    return [f"  {name:<16} {text}" for name, text in entries.items()]
