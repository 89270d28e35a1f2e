"""FSDP2 on a module for as long as it trains. Between steps, and afterwards, it can be plain again."""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.distributed._composable_state import _module_state_mapping
from torch.distributed.device_mesh import DeviceMesh

from tdtrain.compose.blocks import ResidualBlock
from tdtrain.parallel.shards import sharded_like, whole


def blocks_of(module: nn.Module, kinds: tuple[type, ...] = ()) -> list[nn.Module]:
    """The parts that are gathered one at a time, innermost first. One that shares a weight cannot be."""
    uses = Counter(weight for _, weight in module.named_parameters(remove_duplicate=False))

    def owns_its_weights(part: nn.Module) -> bool:
        own = Counter(weight for _, weight in part.named_parameters(remove_duplicate=False))
        return bool(own) and all(uses[weight] == count for weight, count in own.items())

    parts = reversed([*module.modules()][1:])
    return [part for part in parts if isinstance(part, (ResidualBlock, *kinds)) and owns_its_weights(part)]


class _Root(nn.Module):
    """Holds the weights outside the blocks, gathered for a whole step, however that step reaches them."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, step: Callable[[], Any]) -> Any:
        return step()


class Sharding:
    """Shards `module` in place over `mesh`. `root(step)` then runs a function that uses it.

    torch has no way to undo `fully_shard`, so this keeps the original parameters and classes, and knows
    which hooks were added. All processes must call each method together.
    """

    def __init__(self, module: nn.Module, mesh: DeviceMesh, kinds: tuple[type, ...] = ()) -> None:
        from torch.distributed.fsdp import fully_shard

        self.module, self.root, self.is_gathered = module, _Root(module), False
        self._attributes = {part: set(vars(part)) for part in self.root.modules()}
        self._places = [
            (part, name, weight)
            for part in module.modules()
            for name, weight in part.named_parameters(recurse=False, remove_duplicate=False)
        ]
        self._shapes = {weight: weight.shape for *_, weight in self._places}
        for weight in self._shapes:  # FSDP refuses a scalar
            weight.data = torch.atleast_1d(weight.data).contiguous()
        self._classes = {unit: type(unit) for unit in [*blocks_of(module, kinds), self.root]}
        for unit in self._classes:
            fully_shard(unit, mesh=mesh)
        self._originals = {getattr(part, name): weight for part, name, weight in self._places}
        self._put_aside: list[tuple[Any, str, Any]] = []
        self._free_originals()

    def gather(self, device: torch.device) -> None:
        """Give the module its own parameters back, whole. Changes to them last only if it stays so."""
        self.reshard()
        for sharded, weight in self._originals.items():
            weight.data = whole(sharded).to(device).view(self._shapes[weight])
            weight.requires_grad_(sharded.requires_grad)
        for part, name, weight in self._places:
            self._replace(part, name, weight)
        for unit, kind in self._classes.items():
            self._replace(unit, "__class__", kind)
        self._hooks = [(hooks, key, hooks.pop(key)) for hooks, key in self._added_hooks()]
        self.is_gathered = True

    def shard_again(self) -> None:
        while self._put_aside:
            setattr(*self._put_aside.pop())
        for hooks, key, hook in self._hooks:
            hooks[key] = hook
            hooks.move_to_end(key, last=False)
        self._free_originals()
        self.is_gathered = False

    def undo(self, optimizers: list[torch.optim.Optimizer]) -> None:
        """For good, on the CPU. The optimisers go on with the module's own parameters."""
        if not self.is_gathered:
            self.gather(torch.device("cpu"))
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                for sharded in filter(optimizer.state.__contains__, group["params"]):
                    state = self.whole_state(optimizer.state.pop(sharded), sharded)
                    optimizer.state[self._originals[sharded]] = state
                group["params"] = [self._originals[sharded] for sharded in group["params"]]
        for part, names in self._attributes.items():
            _module_state_mapping.pop(part, None)
            for name in [
                name for name in vars(part).keys() - names if "fsdp" in name or "composable" in name
            ]:
                delattr(part, name)

    def reshard(self) -> None:
        """A forward pass with no backward one leaves the root's weights gathered."""
        if not self.is_gathered:
            self.root.reshard()  # type: ignore[operator]

    def state_dict(self, keep: bool) -> dict[str, Any]:
        """As the plain module's, on the CPU. No device holds more than one whole tensor at a time."""
        self.reshard()
        state = self.module.state_dict(keep_vars=True)
        for name, value in state.items():
            if isinstance(value, Tensor):
                state[name] = self._on_cpu(value, value, keep)
        return state

    def whole_state(self, state: dict[str, Any], sharded: Tensor, keep: bool = True) -> dict[str, Any]:
        """An optimiser's state for one weight, as it would be unsharded. Unless kept, it takes no memory."""
        return {
            name: self._on_cpu(value, sharded, keep) if isinstance(value, Tensor) else value
            for name, value in state.items()
        }

    def sharded_state(self, state: dict[str, Any], sharded: Tensor) -> dict[str, Any]:
        """The inverse of `whole_state`. Counters stay as they are."""
        shape = self._shapes[self._originals[sharded]]
        return {
            name: sharded_like(torch.atleast_1d(value), sharded)
            if isinstance(value, Tensor) and name != "step" and (value.ndim or value.shape == shape)
            else value
            for name, value in state.items()
        }

    def share_buffers(self) -> None:
        """The first process's, as under DDP."""
        stored = self.module.state_dict().keys()
        for name, buffer in self.module.named_buffers():
            if name in stored:
                distributed.broadcast(buffer, 0)

    def _on_cpu(self, tensor: Tensor, sharded: Tensor, keep: bool) -> Tensor:
        gathered = whole(tensor).detach()
        if sharded in self._originals and tensor.shape == sharded.shape:
            gathered = gathered.view(self._shapes[self._originals[sharded]])
        return gathered.to("cpu" if keep else "meta")

    def _replace(self, owner: Any, name: str, value: Any) -> None:
        self._put_aside.append((owner, name, getattr(owner, name)))
        setattr(owner, name, value)

    def _added_hooks(self) -> Iterator[tuple[Any, int]]:
        fields = (field for part in self._attributes for field in vars(part).items())
        for hooks in (value for name, value in fields if name.endswith("_hooks") and isinstance(value, dict)):
            for key, hook in list(hooks.items()):
                if str(getattr(hook, "__module__", "")).startswith("torch.distributed.fsdp"):
                    yield hooks, key

    def _free_originals(self) -> None:
        for weight in self._shapes:
            weight.data = weight.new_empty(0)
