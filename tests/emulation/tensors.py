"""CPU tensors that say they are on a card, and refuse what a card's would.

The device is noted on a tensor's storage, so views share it.
"""

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from emulation.autocast import call_with_casts
from emulation.operators import tensors_in

CPU = torch.device("cpu")
CARDS = ("cuda", "mps")
MOVES = {"to", "cpu", "cuda", "type_as"}
# These take tensors on any devices, and leave each where it is.
UNCHECKED = {
    *("copy_", "_foreach_copy_", "view_as", "expand_as", "__set__", "__deepcopy__"),
    *("backward", "grad", "_parse_to", "_has_compatible_shallow_copy_type"),
}
RANDOM = ("rand", "dropout", "bernoulli", "normal", "uniform", "multinomial", "scaled_dot_product_attention")
INVERSE_FOURIER = {"fft_irfft", "fft_irfft2", "fft_irfftn"}


class CardTensors(TorchFunctionMode):
    """While entered, tensors can be made on and moved to the cards of `runtime`."""

    def __init__(self, runtime):
        super().__init__()
        self.runtime = runtime

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name == "__get__":
            return _attribute(func, args[0])
        if name in UNCHECKED:
            output = func(*args, **kwargs)
            return place(output, device_of(args[0])) if name == "__deepcopy__" else output
        if name in MOVES:
            return self._move(func, *args, **kwargs)
        if name == "pin_memory":
            return _pinned(args[0])
        if kwargs.get("device") is not None:
            device = self.runtime.resolve(kwargs["device"])
            output = self._call(func, args, kwargs | {"device": _real(device)}, device)
            return _moved(output, device, tensors_in(args))
        device = _common_device(name, args, kwargs)
        if device.type not in CARDS:
            return func(*args, **kwargs)
        if name == "get_device":
            return device.index
        return place(self._call(func, args, kwargs, device), device)

    def _call(self, func, args, kwargs, device):
        if device.type not in CARDS:
            return func(*args, **kwargs)
        _refuse_as_cuda(func, args, kwargs)
        if any(word in func.__name__ for word in RANDOM):
            func = self.runtime.with_own_generator(func)
        if torch.is_autocast_enabled("cuda"):
            return call_with_casts(func, args, kwargs, torch.get_autocast_dtype("cuda"))
        return func(*args, **kwargs)

    def _move(self, func, tensor, *args, **kwargs):
        if func is Tensor.cpu:
            device, dtype = CPU, None
        elif func is Tensor.cuda:
            index = args[0] if args else kwargs.get("device")
            device, dtype = "cuda" if index is None else index, None
        elif args and isinstance(args[0], Tensor):
            device, dtype = device_of(args[0]), args[0].dtype
        else:
            given = {key: value for key, value in kwargs.items() if key != "copy"}
            device, dtype, *_ = torch._C._nn._parse_to(*args, **given)
        device = device_of(tensor) if device is None else self.runtime.resolve(device)
        options = {key: kwargs[key] for key in ("copy", "memory_format") if key in kwargs}
        return _moved(tensor.to(_real(device), dtype, **options), device, [tensor])


class GradientsFollow(TorchDispatchMode):
    """For the backward pass, whose operators Python does not see: results stay on their inputs' card."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunction():
            output, cards = func(*args, **kwargs or {}), _cards(tensors_in(args))
            return place(output, cards.pop()) if cards else output


def _rows(tensor):
    """Of a tensor that FSDP has sharded, those that this process holds."""
    return getattr(tensor, "_local_tensor", tensor)


def device_of(tensor):
    tensor = _rows(tensor)
    if _has_storage(tensor):
        return getattr(tensor.untyped_storage(), "emulated_device", tensor.device)
    return tensor.device


def place(values, device):
    for tensor in filter(_has_storage, map(_rows, tensors_in(values))):
        if device.type == "mps" and tensor.dtype in (torch.float64, torch.complex128):
            raise TypeError(f"MPS has no {tensor.dtype}.")
        tensor.untyped_storage().emulated_device = device
    return values


def _has_storage(tensor):
    return type(tensor) in (Tensor, nn.Parameter) and tensor.is_cpu and torch._C._has_storage(tensor)


def _real(device):
    return CPU if device.type in CARDS else device


def _cards(tensors):
    return {device for device in map(device_of, tensors) if device.type in CARDS}


def _attribute(getter, tensor):
    device = device_of(tensor)
    if device.type not in CARDS:
        return getter(tensor)
    answers = {Tensor.device: device, Tensor.is_cuda: device.type == "cuda", Tensor.is_cpu: False}
    return answers[getter.__self__] if getter.__self__ in answers else place(getter(tensor), device)


def _moved(output, device, sources):
    """A tensor on one device shares no memory with one on another."""
    if isinstance(output, Tensor) and _has_storage(output):
        elsewhere = [source for source in sources if _has_storage(source) and device_of(source) != device]
        if any(source.untyped_storage() is output.untyped_storage() for source in elsewhere):
            output = output.clone()
    return place(output, device)


def _pinned(tensor):
    """As `_pin_memory` in ATen's Memory.cpp, which keeps the strides and so fails on an expanded tensor."""
    if device_of(tensor) != CPU:
        raise RuntimeError("Only a tensor on the CPU can be pinned.")
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype).copy_(tensor)


def _common_device(name, args, kwargs):
    """Where the result is. CUDA takes indices and single numbers from the host, and nothing else."""
    tensors = tensors_in(args, kwargs)
    if not _cards(tensors):
        return CPU
    if name in ("__getitem__", "__setitem__"):
        indices = tensors_in(args[1])
        values = tensors_in(args[2:]) if indices else []  # into a slice, it is a plain copy
        bound = [args[0], *(index for index in indices if index.ndim and _cards([index]))]
        bound += [value for value in values if value.ndim]
    elif name in ("stack", "cat"):
        bound = tensors
    else:
        is_in_place = name.endswith("_") and not name.endswith("__")
        bound = [tensor for tensor in tensors if tensor.ndim or _cards([tensor])]
        bound += tensors[:1] if is_in_place else []
    devices = set(map(device_of, bound))
    if len(devices) > 1:
        found = " and ".join(sorted(map(str, devices)))
        raise RuntimeError(f"Expected all tensors of {name} to be on the same device, but found {found}.")
    return devices.pop()


def _refuse_as_cuda(func, args, kwargs):
    if func.__name__ in ("numpy", "__array__"):
        raise TypeError("A CUDA tensor cannot be converted to NumPy. Use Tensor.cpu() first.")
    if kwargs.get("generator") is not None:
        raise RuntimeError(f"{func.__name__} on a card was given a generator of the CPU's.")
    if func.__name__ in INVERSE_FOURIER:
        _require_hermitian(func, *args, **kwargs)


@torch.no_grad()
def _require_hermitian(inverse, spectrum, *args, **kwargs):
    """cuFFT's result is undefined for any part of a spectrum that the CPU's transform ignores."""
    forward = getattr(torch.fft, inverse.__name__.removeprefix("fft_i"))
    kept = forward(inverse(spectrum, *args, **kwargs), *args, **kwargs)
    shared = tuple(map(slice, map(min, kept.shape, spectrum.shape)))
    if (kept[shared] - spectrum[shared]).norm() > 1e-4 * spectrum.norm():
        raise RuntimeError(f"{inverse.__name__} was given a spectrum that is not Hermitian.")
