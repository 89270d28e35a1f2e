"""What each of several models would cost on one task."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch

from tdtrain.compose.stack import USUAL_CARD
from tdtrain.config.build import build_task, with_task_defaults
from tdtrain.config.devices import planned_devices, shards_weights, world_size
from tdtrain.config.request import Request
from tdtrain.config.splitting import require_splittable
from tdtrain.costs.estimate import estimate, least_split, process_memory
from tdtrain.costs.memory import free_memory
from tdtrain.costs.probe import Probe
from tdtrain.costs.slab_probe import with_parts
from tdtrain.costs.weights import Processes, weights_of
from tdtrain.errors import UsageError
from tdtrain.parallel import check_splittable
from tdtrain.runs.transfer import choose_architecture, new_config

if TYPE_CHECKING:
    import pandas as pd

PLACEMENT = {"accelerator", "devices", "precision", "lattice_parallel"}


def cost_table(candidates: Mapping[str, Request]) -> "pd.DataFrame":
    import pandas as pd

    configs = {name: new_config(request) for name, request in candidates.items()}
    if not all(config.uses("task") and config.uses("model") for config in configs.values()):
        raise UsageError(
            "cost needs a task, and a model= that it can build at several sizes. For a datamodule, or a "
            "module that builds its own network, a short compare gives the parameters and the seconds."
        )
    trainer = planned_devices(next(iter(configs.values())).trainer)
    configs = {
        name: config.changed(trainer=trainer.model_dump(include=PLACEMENT))
        for name, config in configs.items()
    }
    task = build_task(next(iter(configs.values())))
    configs = {name: with_task_defaults(config, task) for name, config in configs.items()}
    shared, description = next(iter(configs.values())), task.description
    trainer, on_gpu = shared.trainer, trainer.accelerator == "cuda"
    is_absent = on_gpu and not torch.cuda.is_available()  # then the CPU stands in, for all but the time
    device, batches = (
        torch.device("cuda" if on_gpu and not is_absent else "cpu"),
        trainer.accumulate_grad_batches,
    )
    processes = Processes(world_size(trainer), shards_weights(trainer))
    batch_size = -(-shared.batch_size * trainer.lattice_parallel // processes.world_size)
    base, free = 0 if on_gpu else process_memory(), USUAL_CARD if is_absent else free_memory(device)
    rows: list[dict[str, Any]] = []
    left_out, splits = {}, {}
    for name, config in configs.items():
        try:
            require_splittable(config)
            probe = Probe(
                description, choose_architecture(config, description), device, trainer.precision, is_absent
            )
            probe.architecture.require_obeyed(config, skeleton := probe.skeleton())
            if trainer.lattice_parallel > 1:
                check_splittable(skeleton.model, trainer.lattice_parallel)
            probe = with_parts(probe, trainer.lattice_parallel)
            cost = estimate(probe, batch_size, processes)
        except UsageError as error:
            left_out[name] = str(error)
        except RuntimeError as error:
            left_out[name] = f"A trial step, which may be on a smaller lattice, failed: {error}"
        else:
            footprint = cost.memory if on_gpu else cost.footprint
            if footprint > free:
                weights = weights_of(probe, processes, skeleton).memory
                splits[name] = least_split(probe, weights, footprint - weights, free)
            rows.append(
                {
                    "name": name,
                    "tokens": cost.tokens,
                    "parameters": cost.parameters,
                    "flops": cost.flops * batches,
                    "tensor_memory": round(cost.memory),
                    "peak_memory": round(base + footprint),
                    "sent_bytes": round(cost.sent_each_batch * batches + cost.sent_each_step),
                    "step_seconds": cost.seconds * batches,
                    "extrapolated": cost.extrapolated,
                    "fits": footprint <= free,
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
        "processes": processes.world_size,
        "lattice_parallel": trainer.lattice_parallel,
        "device": trainer.accelerator,
        "device_name": "a GPU that is not here" if is_absent else _name_of(device),
        "precision": trainer.precision,
        "free_memory": free,
        "base_memory": base,
        "left_out": left_out,
        "least_splits": {name: split for name, split in splits.items() if split},
    }
    return table


def _name_of(device: torch.device) -> str:
    return (
        torch.cuda.get_device_name() if device.type == "cuda" else f"CPU, {torch.get_num_threads()} thread(s)"
    )
