"""The `train` arguments behind each run of a comparison."""

import shlex
import shutil
import sys
from dataclasses import dataclass

from hydra.core.override_parser.types import Quote, QuotedString

from tdtrain.analysis.comparison import THREADS, ComparisonFolder, Plan, Run
from tdtrain.cli.candidates import Lineup, key_of


@dataclass(frozen=True)
class Commands:
    lineup: Lineup
    plan: Plan
    folder: ComparisonFolder

    @property
    def group(self) -> str:
        """On W&B."""
        return self.lineup.shared.logger.group or f"compare-{self.plan.id}"

    def for_job(self, run: Run) -> list[str]:
        texts: dict[str, object] = {"out": self.folder.run_folder(run).path}
        if self.lineup.shared.logger.kind == "wandb":
            texts |= {"logger.group": self.group, "logger.name": run.place.relative_to("runs")}
        quoted = {key: QuotedString(str(text), Quote.single).with_quotes() for key, text in texts.items()}
        return self._arguments(run, quoted)

    def for_shell(self, run: Run) -> str:
        """Trains a finished run again, in a new folder. On a CPU, the threads decide how sums round."""
        folder = self.folder.run_folder(run)
        on_cpu = folder.config()["trainer"]["accelerator"] == "cpu" and (folder.path / THREADS).exists()
        threads = [f"OMP_NUM_THREADS={int((folder.path / THREADS).read_text())}"] if on_cpu else []
        program = ["tdtrain"] if shutil.which("tdtrain") else [sys.executable, "-m", "tdtrain"]
        return shlex.join([*threads, *program, "train", *self._arguments(run, {})])

    def _arguments(self, run: Run, more: dict[str, str]) -> list[str]:
        entrant = self.plan.entrants[run.candidate]
        sizes = {"model.d_model": entrant.d_model, "model.mlp_ratio": entrant.mlp_ratio}
        own = sizes | {"optim.lr": run.lr, "seed": run.seed} | more
        if self.lineup.shared.trainer.devices != 1:
            own["trainer.devices"] = 1
        (typed,) = (each.arguments for each in self.lineup.candidates if each.name == run.candidate)
        kept = [word for word in typed if key_of(word) not in {*own, "out"}]
        return kept + [f"{key}={value}" for key, value in own.items()]
