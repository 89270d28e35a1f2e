"""`tdtrain train`. The slow imports wait until the arguments are known to be good."""

from typing import Any

import yaml

from tdtrain.cli import launch
from tdtrain.cli.config import resolve, split_config_dir
from tdtrain.cli.hardware import own_device, process_count, settled
from tdtrain.cli.overrides import parse
from tdtrain.cli.sweep import sweep
from tdtrain.training.cluster import Cluster
from tdtrain.training.settings import Settings


def main(arguments: list[str]) -> int:
    if "--cfg" in arguments:
        overrides = [word for word in arguments if word not in ("--cfg", "job", "--resolve")]
        print(
            yaml.safe_dump(resolve(overrides, allow_missing=True), sort_keys=False, allow_unicode=True),
            end="",
        )
        return 0
    if flags := {"-m", "--multirun"} & set(arguments):
        return sweep([word for word in arguments if word not in flags])
    config = resolve(arguments)
    trainer = Settings.check(config).trainer
    if not Cluster.detect().launcher and process_count(trainer) * trainer.num_nodes > 1:
        return launch.run_on_devices(["train", *arguments], process_count(trainer), trainer.num_nodes)
    _train(config, typed={override.key_or_group for override in parse(split_config_dir(arguments)[0])})
    return 0


def _train(config: dict[str, Any], typed: set[str]) -> None:
    from tdtrain.analysis.cost import refuse_if_hopeless
    from tdtrain.cli.advice import advise
    from tdtrain.cli.assemble import build_architecture, build_task, starting_model
    from tdtrain.cli.inherit import inherit
    from tdtrain.training.display import show_facts
    from tdtrain.training.folder import RunFolder
    from tdtrain.training.keys import flatten
    from tdtrain.training.provenance import fingerprints
    from tdtrain.training.resume import report_finished, standing

    settings = Settings.check(inherit(config, typed))
    settings.trainer = settled(settings.trainer, Cluster.detect())
    digests = fingerprints(flatten(settings.plain()))
    if settings.out and standing(RunFolder(settings.out), settings.plain(), digests) == "finished":
        return report_finished(RunFolder(settings.out))
    task = build_task(settings.task)
    architecture = build_architecture(settings, task.description)
    if settings.check_memory and not settings.model.freeze:  # the estimate counts every activation as kept
        share = -(-settings.batch_size // (process_count(settings.trainer) * settings.trainer.num_nodes))
        device = own_device(settings.trainer)
        refuse_if_hopeless(task.description, architecture, share, device, settings.trainer.precision)
    predictor, pretrained = starting_model(settings, task.description, architecture)
    show_facts(task.summary())
    advise(settings, architecture, predictor)

    from tdtrain.training.devices import build_trainer
    from tdtrain.training.fit import Job, train

    return train(
        Job(settings, digests, task, architecture, predictor, pretrained), build_trainer(settings.trainer)
    )
