"""The Newton–Schulz iteration, which Muon orthogonalises its updates with."""

from collections.abc import Iterator

import torch
from torch import Tensor

from tdtrain.ops.affine import MOST_WEIGHTS
from tdtrain.ops.gate import suits_kernels
from tdtrain.ops.library import call
from tdtrain.ops.routes import Operation
from tdtrain.ops.trial import Sample, sample

NEWTON_SCHULZ, STEPS = (3.4445, -4.7750, 2.0315), 5
"""Each step maps a singular value s to a·s + b·s³ + c·s⁵. Together they bring nearly all to about 1."""


@Operation
def orthogonalize(matrices: Tensor) -> Tensor:
    """Each of `(N, rows, columns)` with its singular values brought near 1, and its singular vectors kept."""
    x, (a, b, c) = _tall_and_unit(matrices), NEWTON_SCHULZ
    for _ in range(STEPS):
        gram = x.mT @ x
        x = torch.baddbmm(x, x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), beta=a)
    return x if x.shape == matrices.shape else x.mT


@orthogonalize.checked_on
def _samples(dtype: torch.dtype, width: int) -> Iterator[Sample]:
    for shape in ((2, 19, 7), (2, 7, 19)):
        yield sample(torch.randn(shape, dtype=dtype))


@orthogonalize.route("cpu", torch.float32, name="c++")
def _kernel(matrices: Tensor) -> Tensor | None:
    if not suits_kernels(matrices) or matrices.shape[1] * matrices.shape[2] > MOST_WEIGHTS:
        return None
    x = _tall_and_unit(matrices)
    call("newton_schulz", *x.shape, STEPS, *NEWTON_SCHULZ, x)
    return x if x.shape == matrices.shape else x.mT


def _tall_and_unit(matrices: Tensor) -> Tensor:
    """A contiguous copy of norm 1, turned so that its Gram matrix is the small one."""
    tall = (matrices.mT if matrices.shape[1] < matrices.shape[2] else matrices).contiguous()
    return tall / torch.linalg.vector_norm(tall, dim=(1, 2), keepdim=True).clamp(min=1e-12)
