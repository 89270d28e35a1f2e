"""What every stack of layers promises, checked on one batch."""

from typing import NamedTuple

import torch
from torch import Tensor

from tdtrain.compose import Composition
from tdtrain.testing.report import require, require_same, seeded


class Case(NamedTuple):
    stack: Composition
    x: Tensor
    present: Tensor | None
    condition: Tensor | None = None

    @property
    def exists(self) -> Tensor:
        """Boolean, of the shape of `x`."""
        valid = self.stack.lattice.mask.to(self.x.device)
        return (valid if self.present is None else valid & self.present).unsqueeze(-1).expand_as(self.x)

    def output(self, *, training: bool = True) -> Tensor:
        """In training mode, which is where batch statistics leak; the seed makes dropout repeat itself."""
        with seeded(1):
            further = () if self.condition is None else (self.condition,)
            return self.stack.train(training)(self.x, self.present, *further)

    def output_and_gradients(self) -> tuple[Tensor, dict[str, Tensor | None]]:
        x = self.x.clone().requires_grad_()
        y = self._replace(x=x).output()
        require(y.requires_grad, "the output is cut off from the gradient: look for detach() or no_grad()")
        leaves = {"the input": x} | {n: p for n, p in self.stack.named_parameters() if p.requires_grad}
        weights = torch.arange(y.numel(), device=y.device).view(y.shape).sin()  # a plain sum can cancel
        gradients = torch.autograd.grad((y * weights).sum(), list(leaves.values()), allow_unused=True)
        return y.detach(), dict(zip(leaves, gradients, strict=True))

    def changed_from(self, dim: int, start: int) -> "Case":
        """With other values from index `start` of dimension `dim` on."""
        x = self.x.clone()
        x.movedim(dim, 0)[start:].normal_(1, 2)
        return self._replace(x=x)

    def __str__(self) -> str:
        masked = "" if self.present is None else ", with a mask per sample"
        return f"{type(self.stack).__name__} on {self.stack.lattice}{masked}"


@torch.no_grad()
def shapes(case: Case) -> None:
    y = case.output()
    require(y.shape == case.x.shape, f"an input of shape {tuple(case.x.shape)} gave {tuple(y.shape)}")
    require(y.isfinite().all(), "a finite input gave NaN or infinity")


def masks(case: Case) -> None:
    exists = case.exists
    if case.present is None:
        everywhere = case._replace(present=torch.ones_like(exists[..., 0]))
        require_same(
            everywhere.output(training=False),
            case.output(training=False),
            "a `present` that is true everywhere changes the output",
        )
    if exists.all():
        return
    y, gradients = case.output_and_gradients()
    require((y[~exists] == 0).all(), "the output at absent cells is not exactly 0")
    junk = torch.tensor([torch.nan, torch.inf, -torch.inf]).to(case.x)[torch.randint(3, case.x.shape)]
    spoiled_y, spoiled_gradients = case._replace(x=case.x.where(exists, junk)).output_and_gradients()
    advice = "select with torch.where, since 0 × NaN is NaN"
    require_same(spoiled_y, y, f"NaN or infinity in absent cells changes the output: {advice}")
    for name, gradient in gradients.items():
        spoiled = spoiled_gradients[name]
        if gradient is not None and spoiled is not None and gradient.isfinite().all():
            require_same(spoiled, gradient, f"NaN or infinity in absent cells changes the gradient of {name}")


@torch.no_grad()
def causality(case: Case) -> None:
    if not case.stack.lattice.time:
        return
    y = case.output()
    for step in range(1, case.x.shape[1]):
        require_same(
            case.changed_from(1, step).output()[:, :step],
            y[:, :step],
            f"the future leaks: changing the input from step {step} on changes earlier outputs",
        )
    require_same(
        _part(case, (slice(None), slice(-1))).output(training=False),
        case.output(training=False)[:, :-1],
        "the future leaks: dropping the last step changes earlier outputs",
    )


@torch.no_grad()
def batch_independence(case: Case) -> None:
    require_same(
        case.changed_from(0, 1).output()[:1],
        case.output()[:1],
        "a sample's output changes with the values of its batch mates, as it does under BatchNorm",
    )
    alone = [_part(case, (slice(i, i + 1),)).output(training=False) for i in range(len(case.x))]
    require_same(
        torch.cat(alone), case.output(training=False), "a sample's output alone and in a batch differ"
    )


def gradients(case: Case) -> None:
    _, found = case.output_and_gradients()
    of_input = found["the input"]
    require(of_input is not None and of_input.any(), "no gradient reaches the input: look for detach()")
    _require_gradients(found, "")
    if case.present is not None:
        _, found = case._replace(present=torch.zeros_like(case.present)).output_and_gradients()
        _require_gradients(found, " when no cell is present")


def _require_gradients(found: dict[str, Tensor | None], when: str) -> None:
    unused = [name for name, gradient in found.items() if gradient is None and name != "the input"]
    require(
        not unused, f"no gradient reaches {_some(unused)}{when}, which stops training on several processes"
    )
    spoiled = [
        name for name, gradient in found.items() if gradient is not None and not gradient.isfinite().all()
    ]
    require(not spoiled, f"the gradient of {_some(spoiled)} is NaN or infinite{when}")


def _some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def _part(case: Case, index: tuple[slice, ...]) -> Case:
    present = None if case.present is None else case.present[index]
    condition = None if case.condition is None else case.condition[index[0]]
    return Case(case.stack, case.x[index], present, condition)
