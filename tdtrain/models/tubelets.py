"""Several time steps in one token (Arnab et al., 2021)."""

from typing import NamedTuple

from torch import Tensor

from tdtrain.ops.padding import zero_padded


class Tubelets(NamedTuple):
    """Token `j` writes the `size` steps from `j · size` on, and reads the same ones.

    If it `lags`, it reads those that end at `j · size` instead, so that no output holds a later step.
    """

    size: int
    lags: bool

    def split(self, x: Tensor) -> Tensor:
        """`(B, T, ..., C)` to `(B, tokens, ..., size·C)`, with zeros beyond both ends of time."""
        if self.lags:
            return self.ending_at_each_step(x, stride=self.size)
        return _runs(zero_padded(x, 1, 0, self.size - 1), self.size, self.size)

    def ending_at_each_step(self, x: Tensor, stride: int = 1) -> Tensor:
        """`(B, T, ..., C)` to `(B, T, ..., size·C)`."""
        return _runs(zero_padded(x, 1, self.size - 1, 0), self.size, stride)

    def merge(self, tokens: Tensor, n_steps: int) -> Tensor:
        """`(B, tokens, ..., size·C)` to `(B, n_steps, ..., C)`."""
        return tokens.unflatten(-1, (self.size, -1)).movedim(-2, 2).flatten(1, 2).narrow(1, 0, n_steps)


def _runs(x: Tensor, size: int, stride: int) -> Tensor:
    return x.unfold(1, size, stride).mT.flatten(-2)
