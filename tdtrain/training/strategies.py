"""Lightning strategies that split each sample, or the weights, over several processes."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from lightning import Trainer
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import init_device_mesh
from torch.optim import Optimizer

from tdtrain.errors import UsageError, require_count
from tdtrain.models.lattice_model import LatticeModel
from tdtrain.parallel import group_of, split_model
from tdtrain.parallel.sharding import Sharding
from tdtrain.training.callbacks import GlobalLossCount


class LatticeStrategy(DDPStrategy):
    """Data parallelism between groups of processes, each of which shares its samples as slabs.

    It splits the module's `LatticeModel`, and `LatticeDataModule` gives each process its slab.

    Args:
        lattice_parallel: the processes in a group. They have neighbouring ranks, and so share a node if they
            fit on one.
        options: those of Lightning's `DDPStrategy`.
    """

    def __init__(self, lattice_parallel: int = 1, **options: Any) -> None:
        require_count("lattice_parallel", lattice_parallel)
        super().__init__(**options)
        self.lattice_parallel = lattice_parallel
        self.lattice_group: ProcessGroup | None = None
        """The processes that share this one's samples. None without a split, and until they have met."""

    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        size = self.lattice_parallel
        return {"num_replicas": self.world_size // size, "rank": self.global_rank // size}

    def setup_environment(self) -> None:
        groups, left_over = divmod(self.world_size, self.lattice_parallel)
        if left_over:
            raise UsageError(
                f"lattice_parallel={self.lattice_parallel} does not divide {self.world_size} process(es)."
            )
        super().setup_environment()
        if self.lattice_parallel > 1 and self.lattice_group is None:
            shape, names = (groups, self.lattice_parallel), ("data", "lattice")
            mesh = init_device_mesh(self.root_device.type, shape, mesh_dim_names=names)
            self.lattice_group = mesh.get_group("lattice")

    def setup(self, trainer: Trainer) -> None:
        if self.lattice_group is not None:
            for model in lattice_models(trainer.lightning_module):
                if group_of(model) is not self.lattice_group:
                    split_model(model, self.lattice_group)
            callbacks = trainer.callbacks  # type: ignore[attr-defined]
            if not any(isinstance(callback, GlobalLossCount) for callback in callbacks):
                callbacks.insert(0, GlobalLossCount())  # the mean of the slabs' means is not the sample's
        super().setup(trainer)

    def on_train_start(self) -> None:
        """What is drawn for a whole sample must be the same in all its slabs, even if nobody set a seed."""
        if self.lattice_group is not None:
            first = self.broadcast(int(torch.randint(2**62, ())))
            torch.manual_seed(first + self.distributed_sampler_kwargs["rank"])


class ShardedStrategy(LatticeStrategy):
    """FSDP2: each process holds a share of the weights, their gradients and the optimiser's state.

    The module is sharded only while it trains. It is validated with whole weights, and `fit` leaves it plain.
    A checkpoint is one file, the same as under any other strategy.

    Args:
        lattice_parallel: as in `LatticeStrategy`. The weights are sharded over all processes.
        blocks: classes of your own modules that are gathered one at a time, as tdtrain's residual blocks
            are. Every process must call them, in the same order. All other weights are gathered for a step.
        options: `process_group_backend`, `timeout` and the other arguments that `DDPStrategy` names.
    """

    def __init__(self, lattice_parallel: int = 1, blocks: Sequence[type] = (), **options: Any) -> None:
        super().__init__(lattice_parallel, **options)
        for name in self._ddp_kwargs:
            raise UsageError(f"{name} is an option of DistributedDataParallel, which FSDP does not use.")
        self.blocks = tuple(blocks)
        self.sharding: Sharding | None = None
        self._has_failed = False

    def model_to_device(self) -> None:
        """To train, the weights go there one block at a time, and are sharded as they arrive."""
        assert self.lightning_module
        if self.lightning_module.trainer.state.fn != "fit":
            super().model_to_device()

    def configure_ddp(self) -> None:
        module = self.lightning_module
        assert module
        if not module.automatic_optimization:
            raise UsageError(
                "FSDP gathers weights for a whole training_step, so one that steps its own optimiser would "
                "go on with the old ones. Use trainer.strategy=ddp."
            )
        mesh = init_device_mesh(self.root_device.type, (self.world_size,))
        self.sharding, self._has_failed = Sharding(module, mesh, self.blocks), False
        module.to(self.root_device)
        self.sharding.share_buffers()

    def setup_optimizers(self, trainer: Trainer) -> None:
        super().setup_optimizers(trainer)
        sharded = set(trainer.lightning_module.parameters())
        if not all(sharded.issuperset(_weights_of(optimizer)) for optimizer in self.optimizers):
            raise UsageError(
                "FSDP replaces the weights, so an optimiser that was built earlier would train none of them. "
                "Build it in configure_optimizers."
            )

    def training_step(self, *arguments: Any, **options: Any) -> Any:
        assert self.sharding
        return self.sharding.root(partial(super().training_step, *arguments, **options))

    def optimizer_step(self, optimizer: Optimizer, closure: Any, model: Any = None, **options: Any) -> Any:
        def step() -> Any:
            assert self.sharding
            loss = closure()
            self.sharding.reshard()
            return loss

        return super().optimizer_step(optimizer, step, model, **options)

    def on_validation_start(self) -> None:
        """With whole weights, the processes need not call the model equally often."""
        if self.sharding:
            self.sharding.share_buffers()
            self.sharding.gather(self.root_device)

    def on_validation_end(self) -> None:
        if self.sharding:
            self.sharding.shard_again()

    def lightning_module_state_dict(self) -> dict[str, Any]:
        if not self.sharding:
            return super().lightning_module_state_dict()
        return self.sharding.state_dict(keep=self.is_global_zero)

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        stored: dict[str, Any] = super().optimizer_state(optimizer)
        if not self.sharding:
            return stored
        weights, whole = _weights_of(optimizer), partial(self.sharding.whole_state, keep=self.is_global_zero)
        return stored | {
            "state": {i: whole(state, weights[i]) for i, state in sorted(stored["state"].items())}
        }

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        assert self.sharding
        for optimizer, stored in zip(self.optimizers, checkpoint["optimizer_states"], strict=False):
            weights = _weights_of(optimizer)
            state = {i: self.sharding.sharded_state(own, weights[i]) for i, own in stored["state"].items()}
            optimizer.load_state_dict(stored | {"state": state})

    def on_exception(self, exception: BaseException) -> None:
        self._has_failed = True

    def teardown(self) -> None:
        sharding, self.sharding = self.sharding, None
        if sharding and self._has_failed:  # the others may never join a gathering
            return
        if sharding:
            sharding.undo(self.optimizers)
        super().teardown()


@contextmanager
def whole_weights(trainer: Trainer) -> Iterator[None]:
    """Inside it, a sharded module is plain, for reading. All processes must enter it together."""
    strategy = trainer.strategy
    sharding = strategy.sharding if isinstance(strategy, ShardedStrategy) else None
    if sharding is None or sharding.is_gathered:
        yield
        return
    strategy.on_validation_start()
    yield
    strategy.on_validation_end()


def lattice_models(module: nn.Module) -> list[LatticeModel]:
    """Those that a split applies to, such as a model and its running average. No weight may lie outside."""
    models = [part for part in module.modules() if isinstance(part, LatticeModel)]
    inside = {weight for model in models for weight in model.parameters()}
    outside = [name for name, weight in module.named_parameters() if weight not in inside]
    if outside or not models:
        found = f"the weight {outside[0]} outside one" if models else "none"
        raise UsageError(
            f"lattice_parallel can split only a LatticeModel or ViT, and this module has {found}."
        )
    return models


def _weights_of(optimizer: Optimizer) -> list[torch.Tensor]:
    """In the order by which its `state_dict` numbers them."""
    return [weight for group in optimizer.param_groups for weight in group["params"]]
