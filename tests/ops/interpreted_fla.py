"""Checks flash-linear-attention's routes on the CPU. Triton reads TRITON_INTERPRET=1 when it is imported."""

from importlib import import_module

import torch
import triton

from tdtrain.ops import fla, scan_ragged, selective_scan
from tdtrain.ops.trial import Setting, compare, leaf

initialise = triton.runtime.Autotuner.__init__


def with_one_config(tuner, *arguments, **options):
    """Timing them needs a card."""
    initialise(tuner, *arguments, **options)
    tuner.configs = tuner.configs[:1]


triton.runtime.Autotuner.__init__ = with_one_config
# A loop's counter is a tensor when compiled, and a plain int when interpreted.
import_module("fla.ops.common.chunk_h").range = lambda *ends: (
    triton.language.full((), i, triton.language.int32) for i in range(*ends)
)

for operation in (selective_scan, scan_ragged):
    (route,) = operation.routes
    compare(route.run, operation.twin, operation.samples, Setting(torch.device("cpu"), torch.float32, 12))

inputs = [leaf(1, 70, 1, 16, dtype=torch.float32) for _ in range(3)] + [
    -torch.rand(1, 70, 1, requires_grad=True)
]
compiled = torch.compile(lambda *parts: fla._decayed_attention(*parts), backend="aot_eager", fullgraph=True)
outputs = compiled(*inputs), fla._call(*inputs)
torch.testing.assert_close(*((y, torch.autograd.grad(y.sin().sum(), inputs)) for y in outputs))
