"""The training step: the same update whatever the number of processes or of accumulated batches."""

import copy
from collections.abc import Collection

import torch
from lightning import LightningModule
from torch import Tensor, distributed

from tdtrain.compose.stack import MLP
from tdtrain.data.batch import Batch
from tdtrain.data.draws import mix_seed
from tdtrain.data.objectives import Objective
from tdtrain.mixers.base import Mixer
from tdtrain.training.interrupts import Interrupts
from tdtrain.training.optimiser import build_optimiser, schedule
from tdtrain.training.predictor import Predictor
from tdtrain.training.settings import Settings


class Learner(LightningModule):
    """Gradients are summed over targets, and divided by their global count once that is known."""

    loss: Tensor
    grad_norm: Tensor
    lr: float

    def __init__(
        self,
        predictor: Predictor,
        objective: Objective,
        settings: Settings,
        interrupts: Interrupts,
        pretrained: Collection[str] = (),
    ) -> None:
        super().__init__()
        self.predictor, self.objective, self.settings = predictor, objective, settings
        self.interrupts, self.pretrained = interrupts, pretrained
        self.average = copy.deepcopy(predictor).requires_grad_(False).eval() if settings.optim.ema else None
        self.signal = 0
        """A signal that some process has received, as all have agreed."""
        description = predictor.description
        targets = settings.batch_size * (1 if description.pooled else description.lattice.n_valid)
        # Keeps sums in float16's range; a power of two rounds nothing.
        self._unit = 2.0 ** targets.bit_length()
        self._tallies: list[Tensor] = []

    @property
    def candidate(self) -> Predictor:
        """The weights that are validated."""
        return self.predictor if self.average is None else self.average

    def configure_optimizers(self) -> torch.optim.Optimizer:
        # Lightning leaves a fused optimiser's float16 gradients scaled, so they could not be clipped.
        fused = self.trainer.precision != "16-mixed"
        return build_optimiser(self.predictor.model, self.settings.optim, self.pretrained, fused)

    def on_train_start(self) -> None:
        self._trained = [p for p in self.predictor.parameters() if p.requires_grad]
        sample = self.trainer.train_dataloader.dataset[0].to(self.device)  # type: ignore[union-attr]
        if self.settings.compile:
            compile_in_place(self.predictor, varying_mask=sample.present is not None)
        if self.trainer.world_size > 2:
            self._settle_buckets(sample)

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        noise = mix_seed(
            "dropout", self.settings.seed, self.global_step, len(self._tallies), self.global_rank
        )
        if self.device.type == "cuda":
            torch.cuda.manual_seed(noise)
        else:
            torch.default_generator.manual_seed(noise)
        tally = self.objective.loss(self.predictor(batch.x, batch.present), batch)
        total, count = tally.total.sum(), tally.n.sum()
        if self.global_rank >= self.settings.batch_size:  # this process only repeats another's sample
            total, count = total * 0, count * 0
        self._tallies.append(torch.stack([total.detach().double(), count.double()]))
        return total / self._unit

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        total, count = self._agree()
        count = count.clamp(min=1)
        # Lightning and DDP have averaged over the batches and processes.
        scale = self._unit * self.trainer.accumulate_grad_batches * self.trainer.world_size / count
        gradients = [p.grad for p in self._trained if p.grad is not None]
        norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients)))
        self.loss, self.grad_norm = total / count, norm * scale
        if limit := self.settings.trainer.gradient_clip_val:
            scale = scale * (limit / self.grad_norm).clamp(max=1)
        torch._foreach_mul_(gradients, scale.to(gradients[0].dtype))

        share = schedule(self.global_step, self.settings.trainer.max_steps, self.settings.optim.warmup)
        self.lr = share * self.settings.optim.lr
        for group in optimizer.param_groups:
            group["lr"] = share * group["peak_lr"]

    @torch.no_grad()
    def update_average(self) -> None:
        if self.average is None:
            return
        decay = min(self.settings.optim.ema, self.global_step / (self.global_step + 9))  # forgets the start
        torch._foreach_lerp_(list(self.average.parameters()), list(self.predictor.parameters()), 1 - decay)
        for kept, current in zip(self.average.buffers(), self.predictor.buffers(), strict=True):
            kept.copy_(current)

    def _agree(self) -> Tensor:
        """The step's loss and count over all processes. Any signal travels with them."""
        tally = self._tallies[0] if len(self._tallies) == 1 else torch.stack(self._tallies).sum(0)
        self._tallies = []
        if self.trainer.world_size == 1:
            self.signal = self.interrupts.signal
            return tally
        received = self.interrupts.signal
        shared = torch.cat([tally, tally.new_tensor([received == number for number in Interrupts.SIGNALS])])
        distributed.all_reduce(shared)
        self.signal = max(
            number * bool(n) for number, n in zip(Interrupts.SIGNALS, shared[2:].tolist(), strict=True)
        )
        return shared[:2]

    def _settle_buckets(self, sample: Batch) -> None:
        """DDP regroups gradients after its first pass, which changes how sums of three or more round.

        A discarded pass makes the first step after a resume round as it would have without one.
        """
        buffers = [buffer.clone() for buffer in self.buffers()]
        self.trainer.strategy.training_step(sample, 0).backward()  # type: ignore[union-attr]
        self.zero_grad()
        self._tallies = []
        for buffer, kept in zip(self.buffers(), buffers, strict=True):
            buffer.copy_(kept)


def compile_in_place(predictor: Predictor, varying_mask: bool) -> None:
    """One graph for the whole model. If masks vary, so do the rows, and the packing stays eager."""
    if not varying_mask:
        predictor.compile(dynamic=False)
        return
    for module in predictor.modules():
        if isinstance(module, Mixer | MLP):
            module.compile(dynamic=True)
