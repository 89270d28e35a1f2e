"""What each of several models would cost on one task."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch

from tdtrain.config.build import build_task, with_task_defaults
from tdtrain.config.devices import process_count, resolve_devices
from tdtrain.config.request import Request
from tdtrain.costs.estimate import estimate, process_memory
from tdtrain.costs.memory import free_memory
from tdtrain.costs.probe import Probe
from tdtrain.distributed import DistInfo
from tdtrain.errors import UsageError
from tdtrain.runs.transfer import choose_architecture, new_config

if TYPE_CHECKING:
    import pandas as pd


def cost_table(candidates: Mapping[str, Request]) -> "pd.DataFrame":
    import pandas as pd

    configs = {name: new_config(request) for name, request in candidates.items()}
    if not all(config.uses("task") and config.uses("model") for config in configs.values()):
        raise UsageError(
            "cost needs a task, and a model= that it can build at several sizes. For a datamodule, or a "
            "module that builds its own network, a short compare gives the parameters and the seconds."
        )
    task = build_task(next(iter(configs.values())))
    configs = {name: with_task_defaults(config, task) for name, config in configs.items()}
    shared, description = next(iter(configs.values())), task.description
    trainer = resolve_devices(shared.trainer, DistInfo())
    device, batches = torch.device(trainer.accelerator), trainer.accumulate_grad_batches
    batch_size = -(-shared.batch_size // (process_count(trainer) * trainer.num_nodes))
    base, free = process_memory() if device.type == "cpu" else 0, free_memory(device)
    rows: list[dict[str, Any]] = []
    left_out = {}
    for name, config in configs.items():
        try:
            probe = Probe(description, choose_architecture(config, description), device, trainer.precision)
            probe.architecture.require_obeyed(config, probe.skeleton())
            cost = estimate(probe, batch_size)
        except UsageError as error:
            left_out[name] = str(error)
        except RuntimeError as error:
            left_out[name] = f"A trial step, which may be on a smaller lattice, failed: {error}"
        else:
            rows.append(
                {
                    "name": name,
                    "tokens": cost.tokens,
                    "parameters": cost.parameters,
                    "flops": cost.flops * batches,
                }
                | {"tensor_memory": round(cost.memory), "peak_memory": round(base + cost.footprint)}
                | {
                    "step_seconds": cost.seconds * batches,
                    "extrapolated": cost.extrapolated,
                    "fits": cost.footprint <= free,
                }
            )
    if not rows:
        raise UsageError("\n".join(dict.fromkeys(left_out.values())))
    present = f", {description.occupancy:.0%} present in each sample" if description.occupancy < 1 else ""
    steps = f", {description.steps} steps" if description.lattice.time else ""
    table = pd.DataFrame(rows)
    table.attrs = {
        "lattice": f"{description.lattice}{steps}{present}",
        "batch_size": batch_size,
        "max_steps": trainer.max_steps,
        "device": device.type,
        "device_name": torch.cuda.get_device_name()
        if device.type == "cuda"
        else f"CPU, {torch.get_num_threads()} thread(s)",
        "precision": trainer.precision,
        "free_memory": free,
        "base_memory": base,
        "left_out": left_out,
    }
    return table
