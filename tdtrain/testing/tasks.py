"""Checks of a task against the contract that training relies on."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from tdtrain.data import Batch, Classification, Regression, Task
from tdtrain.data.draws import Draw
from tdtrain.data.task import Split
from tdtrain.lattice.packing import check_input
from tdtrain.testing.report import require, run_checks, seeded, seen_in

DRAW = Draw(seed=0, step=0, size=4)
HELD_OUT: tuple[Split, ...] = ("val", "test")
TRAINING_STEPS = 50


def check_task(task: Task) -> None:
    """Check a built task's batches, objective and baselines against its description. No model is trained."""
    checks = {
        "shapes": _shapes,
        "masks": _masks,
        "determinism": _determinism,
        "batch independence": _batch_independence,
        "splits": _splits,
        "gradients": _gradients,
        "metrics": _metrics,
        "trainability": _trainability,
    }
    run_checks(
        f"The task {type(task).__name__}", {name: partial(check, task) for name, check in checks.items()}
    )


def _shapes(task: Task) -> None:
    for split in HELD_OUT:
        require(task.size(split) > 0, f"the {split} split is empty")
    for split, batch in _batches(task):
        with seen_in(f"a {split} batch"):
            wanted = DRAW.size if split == "train" else len(_first(task, split))
            counts = {name: len(value) for name, value in _fields(batch).items()}
            require(
                set(counts.values()) == {wanted}, f"{wanted} samples were asked for, but there are {counts}"
            )
            require(batch.x.is_floating_point(), f"x must be floating point, not {batch.x.dtype}")
            if split == "train" or not task.mixed_sizes:
                check_input(task.description.lattice, batch.x, batch.present, task.description.d_input)
            output, y = _output(task, batch), batch.y
            if type(task.objective) in (Regression, Classification):
                shape = output.shape if type(task.objective) is Regression else output.shape[:-1]
                require(
                    y.shape == shape, f"y has shape {tuple(y.shape)}, but the description says {tuple(shape)}"
                )
            if type(task.objective) is Classification:
                in_range = y.dtype == torch.int64 and y.min() >= -1 and y.max() < output.shape[-1]
                require(
                    in_range, f"classes must be int64 from 0 to {output.shape[-1] - 1}, or -1 if not scored"
                )
            total, n = task.objective.loss(output, batch)
            require(
                total.shape == n.shape == (wanted,), "the loss must give one total and one count per sample"
            )


def _masks(task: Task) -> None:
    valid = torch.tensor(True) if task.mixed_sizes else task.description.lattice.mask
    for split, batch in _batches(task):
        with seen_in(f"a {split} batch"):
            exists = valid.expand(batch.x.shape[:-1])
            exists = exists if batch.present is None else exists & batch.present
            require(not batch.x[exists].isinf().any(), "x is infinite at a present cell")
            require(
                task.description.missing_inputs or not batch.x[exists].isnan().any(),
                "x is NaN at a present cell: mark the cell absent, or set missing_inputs in the description",
            )
            if not task.description.pooled and not exists.all():
                require(
                    not _loss_gradient(task, batch)[~exists].nan_to_num().any(),
                    "an absent cell is scored: its target must be NaN, or -1 for classes",
                )


def _determinism(task: Task) -> None:
    with seeded(1):
        first = dict(_batches(task))
    for split, batch in _batches(task):
        require(
            _same(batch, first[split]),
            f"the same {split} batch differs when asked for twice, so a run cannot resume exactly: "
            "take all randomness from the generator or draw that the task is given",
        )


def _batch_independence(task: Task) -> None:
    shares = [task.train_batch(DRAW._replace(share=share)) for share in (slice(1), slice(1, None))]
    require(
        _same(Batch.join(shares), task.train_batch(DRAW)),
        "the shares of a training batch do not add up to it, so the number of processes changes the training",
    )
    for split in HELD_OUT:
        samples = _first(task, split)
        alone = Batch.join([task.batch(split, sample) for sample in samples.split(1)])
        require(_same(alone, task.batch(split, samples)), f"a {split} sample changes with its batch mates")


def _splits(task: Task) -> None:
    val, test = (task.batch(split, _first(task, split)) for split in HELD_OUT)
    n = min(val.size, test.size)
    require(not _same(val.take(slice(n)), test.take(slice(n))), "val and test start with the same samples")


def _gradients(task: Task) -> None:
    gradient = _loss_gradient(task, task.train_batch(DRAW))
    require(
        gradient.isfinite().all(), "the gradient of the loss is NaN or infinite: drop unscored targets first"
    )
    require(
        gradient.any(), "the loss of a training batch does not depend on the output: is any target scored?"
    )


def _metrics(task: Task) -> None:
    objective, batch = task.objective, task.batch("val", _first(task, "val"))
    require(objective.metric in objective.names, f"the metric {objective.metric!r} is not among the names")
    predictions = {f"the baseline {name!r}": predict(batch) for name, predict in task.baselines().items()}
    for source, prediction in (
        {"a model": objective.predict(_output(task, batch), batch)} | predictions
    ).items():
        tallies = objective.tally(prediction, batch)
        for name in objective.names:
            require(name in tallies, f"tally lacks {name!r}, which is among the objective's names")
            require(tallies[name].total.shape == (batch.size,), f"{name!r} needs one total per sample")
            require(tallies[name].total.isfinite().all(), f"{name!r} is NaN or infinite for {source}")


def _trainability(task: Task) -> None:
    """Descend the loss with the output itself as the weights: the metric must follow."""
    objective, batch = task.objective, task.train_batch(DRAW)
    start, scaling = _output(task, batch), task.description.output_scaling
    unit = 1 if scaling is None else torch.tensor(scaling.std).repeat(start.shape[-1] // len(scaling.std))
    change = torch.zeros_like(start, requires_grad=True)
    optimiser = torch.optim.Adam([change], lr=0.1)
    for _ in range(TRAINING_STEPS):
        optimiser.zero_grad()
        objective.loss(start + unit * change, batch).total.sum().backward()
        optimiser.step()
    tallies = [
        objective.tally(objective.predict(y, batch), batch) for y in (start, start + unit * change.detach())
    ]
    before, after = (
        tally[objective.metric].total.sum() / tally[objective.metric].n.sum() for tally in tallies
    )
    require(
        after >= before if objective.higher_is_better else after < before,
        f"lowering the loss moves {objective.metric!r} from {before:.3g} to {after:.3g}, "
        f"though higher_is_better is {objective.higher_is_better}",
    )


def _batches(task: Task) -> Iterator[tuple[Split, Batch]]:
    yield "train", task.train_batch(DRAW)
    for split in HELD_OUT:
        yield split, task.batch(split, _first(task, split))


def _first(task: Task, split: Split) -> Tensor:
    return torch.arange(min(task.size(split), 1 if task.mixed_sizes else DRAW.size))


def _output(task: Task, batch: Batch) -> Tensor:
    """What an untrained model might give, in the user's units."""
    description, scaling = task.description, task.description.output_scaling

    def untrained(x: Tensor, present: Tensor | None) -> Tensor:
        noise = torch.randn(*x.shape[: 1 if description.pooled else -1], description.d_output)
        return noise if scaling is None else noise * torch.tensor(scaling.std) + torch.tensor(scaling.mean)

    return task.objective.output(untrained, batch)


def _loss_gradient(task: Task, batch: Batch) -> Tensor:
    output = _output(task, batch).requires_grad_()
    return torch.autograd.grad(task.objective.loss(output, batch).total.sum(), output)[0]


def _fields(batch: Batch) -> dict[str, Tensor]:
    present = {} if batch.present is None else {"present": batch.present}
    return {"x": batch.x, "y": batch.y} | present | (batch.extra or {})


def _same(a: Batch, b: Batch) -> bool:
    first, second = _fields(a), _fields(b)
    return first.keys() == second.keys() and all(
        value.shape == second[name].shape and torch.allclose(value, second[name], equal_nan=True)
        for name, value in first.items()
    )
