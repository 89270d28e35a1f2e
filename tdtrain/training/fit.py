"""One run, on each of its processes."""

from pathlib import Path

from tdtrain.config.schema import Config
from tdtrain.runs.folder import RunFolder
from tdtrain.training import build, results
from tdtrain.training.attempt import Attempt
from tdtrain.training.best_weights import BestWeights
from tdtrain.training.trainer import build_trainer, run_scope


def fit(config: Config, digests: dict[str, str]) -> Path:
    """Train, test and write the run folder. `config` has its `out` and its devices."""
    with run_scope(config) as peers:
        config = config.changed(out=peers.from_first(config.out))
        folder = RunFolder(str(config.out))

        config, task = build.task(config, folder)  # no task, if the user brings a DataModule
        datamodule = build.datamodule(config, task)
        architecture, model = build.model(config, task or datamodule, folder)
        module = build.module(config, task, architecture, model, folder)
        config = build.as_built(config, task, architecture, module, folder)

        attempt = Attempt(config, folder, peers, architecture, BestWeights(config, task, model, module))
        trainer = build_trainer(config, attempt.callbacks, attempt.loggers, module)

        with attempt.opened(trainer, digests) as is_unfinished:
            if is_unfinished:
                trainer.fit(module, datamodule=datamodule, ckpt_path=attempt.checkpoint)
                results.take_best_weights(attempt, trainer)
                if results.can_test(trainer):
                    trainer.test(module, datamodule=datamodule, verbose=False)
                results.write(attempt, trainer)
        peers.meet()  # the first one may still be drawing
    return folder.path
