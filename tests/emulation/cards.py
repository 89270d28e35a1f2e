"""Emulated cards, on which Lightning's own CUDA path runs. No CUDA kernel does."""

import os
from contextlib import ExitStack, contextmanager, nullcontext
from functools import wraps
from types import SimpleNamespace
from unittest import mock

import torch
import torch._dynamo  # on import it asks about CUDA, and must keep the true answers
from lightning.fabric.accelerators.cuda import _check_cuda_matmul_precision
from lightning.fabric.accelerators.mps import MPSAccelerator
from torch.utils import checkpoint
from torch.utils.data.dataloader import _BaseDataLoaderIter

from emulation.flash import flash_attention
from emulation.nccl import nccl_over_gloo
from emulation.tensors import CARDS, CardTensors, GradientsFollow

COUNT_VARIABLE = "EMULATED_CARDS"  # by which child processes learn of the cards
MEMORY = 2**35
CAPABILITY = (8, 0)  # Ampere, the first with bf16 and TF32


@contextmanager
def emulated_cards(count=1):
    """Inside it, this process sees `count` cards. So do its children, if they call `inherited_cards`."""
    runtime = Runtime(count)
    _check_cuda_matmul_precision.cache_clear()  # Lightning makes this check once in a process
    with ExitStack() as stack:
        variables = {COUNT_VARIABLE: str(count), "PYTORCH_DDP_USE_SIDE_STREAM": "0"}
        stack.enter_context(mock.patch.dict(os.environ, variables))
        stack.enter_context(mock.patch.multiple(torch.cuda, **runtime.functions()))
        stack.enter_context(mock.patch.object(torch.backends.cudnn, "is_acceptable", lambda tensor: False))
        stack.enter_context(mock.patch.object(torch.accelerator, "current_stream", Idle))
        stack.enter_context(_pinning_loaders())
        stack.enter_context(nccl_over_gloo())
        stack.enter_context(flash_attention())
        for engines in ("tdtrain.ops.ragged_attention.HAS_TRITON", "tdtrain.ops.fla.HAS_FLA"):
            stack.enter_context(mock.patch(engines, False))  # Triton would look for a real card
        stack.enter_context(_tensors_on_cards(runtime))
        yield


@contextmanager
def emulated_mps():
    """A Mac's GPU, which a bare Trainer picks. All that is emulated of it is that it has no float64."""
    with mock.patch.object(MPSAccelerator, "is_available", lambda: True), _tensors_on_cards(Runtime(1)):
        yield


def inherited_cards():
    """The cards that a parent process emulates, unless a fork has brought them along."""
    is_needed = COUNT_VARIABLE in os.environ and not torch.cuda.device_count()
    return emulated_cards(int(os.environ[COUNT_VARIABLE])) if is_needed else nullcontext()


class Runtime:
    """The state behind `torch.cuda`: the current device, and a generator apart from the CPU's."""

    def __init__(self, count):
        self.count, self.current, self.generator = count, 0, torch.Generator()
        self.generator.seed()

    def device_count(self):
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        return self.count if visible is None else len([name for name in visible.split(",") if name])

    def resolve(self, device):
        device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
        if device.type not in CARDS:
            return device
        index = self.current if device.index is None else device.index
        if index >= self.device_count():
            raise RuntimeError(f"CUDA error: invalid device ordinal {index}")
        return torch.device(device.type, index)

    def set_device(self, device):
        self.current = self.resolve(device).index

    def with_own_generator(self, draw):
        @wraps(draw)
        def on_the_card(*args, **kwargs):
            host_state = torch.get_rng_state()
            torch.set_rng_state(self.generator.get_state())
            try:
                return draw(*args, **kwargs)
            finally:
                self.generator.set_state(torch.get_rng_state())
                torch.set_rng_state(host_state)

        return on_the_card

    def functions(self):
        """Those of `torch.cuda` that Lightning, torch and tdtrain call."""
        properties = SimpleNamespace(name="emulated card", total_memory=MEMORY)
        constants = {
            "get_device_capability": CAPABILITY,
            "get_device_name": properties.name,
            "get_device_properties": properties,
            "is_bf16_supported": True,
            "is_current_stream_capturing": False,
            "mem_get_info": (MEMORY, MEMORY),
            **dict.fromkeys(("memory_allocated", "memory_reserved", "max_memory_allocated"), 0),
            **dict.fromkeys(("_lazy_init", "empty_cache", "reset_peak_memory_stats", "synchronize")),
            **dict.fromkeys(("Stream", "current_stream", "Event"), Idle()),
            "stream": nullcontext(),
            "device": nullcontext(),
        }
        return {name: _always(value) for name, value in constants.items()} | {
            "is_available": lambda: self.device_count() > 0,
            "device_count": self.device_count,
            "current_device": lambda: self.current,
            "set_device": self.set_device,
            "manual_seed": self.generator.manual_seed,
            "manual_seed_all": self.generator.manual_seed,
            "get_rng_state": lambda device=None: self.generator.get_state(),
            "set_rng_state": lambda state, device=None: self.generator.set_state(state),
            "get_rng_state_all": lambda: [self.generator.get_state()],
            "set_rng_state_all": lambda states: self.generator.set_state(states[0]),
        }


class Idle:
    """A stream or an event of a card that has always finished its work."""

    def __getattr__(self, name):
        return _always(name != "is_capturing" and self)


def _always(value):
    return lambda *args, **kwargs: value


def _pinning_loaders():
    """A DataLoader pins only if torch has a real accelerator. With workers it would pin in a thread."""
    initialise = _BaseDataLoaderIter.__init__

    def pinning(iterator, loader):
        with mock.patch.object(torch.accelerator, "is_available", lambda: not loader.num_workers):
            initialise(iterator, loader)

    return mock.patch.object(_BaseDataLoaderIter, "__init__", pinning)


@contextmanager
def _tensors_on_cards(runtime):
    """torch leaves a mode for the call that it handles, so what that call calls sees the true devices.

    So the backward pass enters the mode again, and recomputation does not compare its tensors' devices.
    """
    run_backward = torch.autograd._engine_run_backward

    def backward_on_cards(*args, **kwargs):
        with CardTensors(runtime), GradientsFollow():
            return run_backward(*args, **kwargs)

    def without_device(tensor):
        return {"shape": tensor.shape, "dtype": tensor.dtype}

    with (
        mock.patch.object(torch.autograd, "_engine_run_backward", backward_on_cards),
        mock.patch.dict(checkpoint._allowed_determinism_checks_to_fns, default=without_device),
        CardTensors(runtime),
    ):
        yield
