"""`tdtrain cost`."""

from pathlib import Path
from typing import Any

import torch

from tdtrain.analysis.cost import estimate, process_memory
from tdtrain.analysis.memory import free_memory, in_bytes, with_prefix
from tdtrain.analysis.probe import Probe
from tdtrain.analysis.tables import duration, show_table
from tdtrain.cli.assemble import build_architecture, build_task
from tdtrain.cli.candidates import COMPOSITIONS, Candidate, line_up, take_keys
from tdtrain.cli.hardware import process_count, settled
from tdtrain.cli.inherit import inherit
from tdtrain.cli.overrides import own_keys
from tdtrain.data.description import Description
from tdtrain.errors import UsageError
from tdtrain.files import write_json
from tdtrain.training.cluster import Cluster
from tdtrain.training.display import say, show_facts
from tdtrain.training.settings import Settings, TrainerSettings

FORMAT = 1
HEADER = ["", "tokens", "parameters", "FLOPs", "tensors", "peak memory", "step", "run", ""]


def main(arguments: list[str]) -> None:
    own, rest = take_keys(arguments, ["output"])
    output = own_keys(own, [], {"output": None})["output"]
    lineup = line_up(rest, COMPOSITIONS)
    trainer = settled(lineup.shared.trainer, Cluster())
    device = torch.device(trainer.accelerator)
    batch_size = -(-lineup.shared.batch_size // (process_count(trainer) * lineup.shared.trainer.num_nodes))
    description = build_task(lineup.shared.task).description
    base, free = process_memory() if device.type == "cpu" else 0, free_memory(device)

    present = f", {description.occupancy:.0%} present in each sample" if description.occupancy < 1 else ""
    steps = f", {description.steps} steps" if description.lattice.time else ""
    name = (
        torch.cuda.get_device_name() if device.type == "cuda" else f"CPU, {torch.get_num_threads()} thread(s)"
    )
    show_facts(
        {
            "lattice": f"{description.lattice}{steps}{present}",
            "batch": f"{batch_size} on each device",
            "device": f"{name}, {trainer.precision}, {in_bytes(free)} free",
        }
    )
    rows, refused = [], {}
    for candidate in lineup.candidates:
        try:
            rows.append(_row(candidate, description, trainer, batch_size, base, free))
        except UsageError as error:
            refused[candidate.name] = str(error)
        except RuntimeError as error:
            refused[candidate.name] = f"A trial step, which may be on a smaller lattice, failed: {error}"
    if not rows:
        raise UsageError("\n".join(dict.fromkeys(refused.values())))
    show_table(HEADER, [_cells(row, trainer) for row in rows])
    for name, reason in refused.items():
        say(f"{name} is left out. {reason}", "yellow")
    say("Tokens are per sample, and FLOPs per step. ~ marks what is extrapolated from a smaller probe.")
    if base:
        say(f"Peak memory is the whole process's, of which {in_bytes(base)} is Python, libraries and data.")
    if not all(row["fits"] for row in rows):
        say("For less memory, try model.patch=4, a smaller batch_size or model.checkpoint=true.", "yellow")
    if output:
        write_json(Path(str(output)).expanduser(), {"format": FORMAT, "device": device.type, "rows": rows})
        say(f"Wrote {output}")


def _row(
    candidate: Candidate,
    description: Description,
    trainer: TrainerSettings,
    batch_size: int,
    base: float,
    free: int,
) -> dict[str, Any]:
    typed = {word.partition("=")[0] for word in candidate.arguments}
    settings = Settings.check(inherit(candidate.settings.plain(), typed))
    architecture = build_architecture(settings, description)
    cost = estimate(
        Probe(description, architecture, torch.device(trainer.accelerator), trainer.precision), batch_size
    )
    return {
        "name": candidate.name,
        "tokens": cost.tokens,
        "parameters": cost.parameters,
        "flops": cost.flops * trainer.accumulate_grad_batches,
        "tensor_memory": round(cost.memory),
        "peak_memory": round(base + cost.footprint),
        "step_seconds": cost.seconds * trainer.accumulate_grad_batches,
        "extrapolated": cost.extrapolated,
        "fits": cost.footprint <= free,
    }


def _cells(row: dict[str, Any], trainer: TrainerSettings) -> list[str]:
    estimates = [
        with_prefix(row["flops"]),
        in_bytes(row["tensor_memory"]),
        in_bytes(row["peak_memory"]),
        duration(row["step_seconds"]),
        duration(row["step_seconds"] * trainer.max_steps),
    ]
    marked = ["~" * (row["extrapolated"] and cell != "-") + cell for cell in estimates]
    return [
        row["name"],
        f"{row['tokens']:,}",
        f"{row['parameters']:,}",
        *marked,
        "" if row["fits"] else "too large",
    ]
