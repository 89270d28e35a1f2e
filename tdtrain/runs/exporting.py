"""A trained model as a `torch.export` program or as ONNX. Each is checked against the model."""

import io
import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram

from tdtrain.data.calling import output_and_loss, weight_of
from tdtrain.data.scaled_model import ScaledModel
from tdtrain.errors import UsageError

Inputs = dict[str, Tensor]
Runner = Callable[[Inputs], Tensor]
ONNX_PACKAGES = ("onnx", "onnxscript", "onnxruntime")


class Exported(NamedTuple):
    file: bytes
    shapes: dict[str, list[int | str]]
    """Of each input, in order. `B` and `T` may be any size."""


class _Output(nn.Module):
    """A model that takes the inputs of these names by position, and returns no loss of its own."""

    def __init__(self, model: ScaledModel, names: list[str]) -> None:
        super().__init__()
        self.model, self.names = model, names

    def forward(self, x: Tensor, second: Tensor | None = None, third: Tensor | None = None) -> Tensor:
        """Not `*inputs`, with which torch 2.9 cannot run the exported program."""
        return output_and_loss(self.model(**dict(zip(self.names, (x, second, third), strict=False))))[0]


def exported(model: ScaledModel, suffix: str, with_mask: bool) -> Exported:
    """For any batch size, and for any length of time if the model can be traced so."""
    if suffix == ".onnx" and not all(map(find_spec, ONNX_PACKAGES)):
        raise UsageError(f"ONNX needs {', '.join(ONNX_PACKAGES)}. Install them: pip install 'tdtrain[onnx]'")
    description = model.requires_grad_(False).description
    steps = max(description.steps, 2)  # a traced size of 1 is taken for a constant
    for any_length in (True, False) if description.lattice.time else (False,):
        try:
            example = _example(model, 3, steps if any_length else description.steps, with_mask)
            with _quietly():
                file, run = FORMATS[suffix](_traced(model, example, any_length), [*example])
                for batch, length in ((1, 1), (5, steps + 37)):
                    given = _example(model, batch, length if any_length else description.steps, with_mask)
                    _require_close(model, run(given), model.infer(**given))
        except Exception as error:  # the tracer's errors share no class
            reason = _reason(error)
            continue
        shapes: dict[str, list[int | str]] = {
            name: ["B", *value.shape[1:]] for name, value in example.items()
        }
        for name in shapes.keys() - {"condition"} if any_length else ():
            shapes[name][1] = "T"
        return Exported(file, shapes)
    other = " A .pt2 file takes more kinds of model." if suffix == ".onnx" else ""
    raise UsageError(
        f"This run's model cannot be exported{' with a mask' if with_mask else ''}: {reason}{other}"
    )


def _as_program(program: ExportedProgram, names: list[str]) -> tuple[bytes, Runner]:
    saved = io.BytesIO()
    torch.export.save(program, saved)
    module = torch.export.load(io.BytesIO(saved.getvalue())).module()
    return saved.getvalue(), lambda given: module(*given.values())


def _as_onnx(program: ExportedProgram, names: list[str]) -> tuple[bytes, Runner]:
    import onnxruntime

    graph = torch.onnx.export(program, input_names=names, output_names=["y"], dynamo=True, verbose=False)
    assert graph is not None
    file, options = graph.model_proto.SerializeToString(), onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, torch.get_num_threads()
    session = onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"])

    def run(given: Inputs) -> Tensor:
        return torch.from_numpy(session.run(None, {name: value.numpy() for name, value in given.items()})[0])

    return file, run


FORMATS = {".pt2": _as_program, ".onnx": _as_onnx}


def _traced(model: ScaledModel, example: Inputs, any_length: bool) -> ExportedProgram:
    sizes: Any = torch.export.ShapesCollection()
    for name, value in example.items():
        sizes[value] = {0: Dim.DYNAMIC} | ({1: Dim.DYNAMIC} if any_length and name != "condition" else {})
    return torch.export.export(
        _Output(model, [*example]).eval(), tuple(example.values()), dynamic_shapes=sizes
    )


def _example(model: ScaledModel, batch: int, steps: int, with_mask: bool) -> Inputs:
    """Its masks range from nearly full to nearly empty. An absent cell is NaN, which would show if read."""
    description, dtype, rng = model.description, weight_of(model).dtype, torch.Generator().manual_seed(0)
    x = torch.randn(batch, *description.input_shape(steps), generator=rng, dtype=dtype)
    mean, std = (0, 1) if model.input_scaling is None else model.input_scaling(dtype)
    inputs = {"x": x * std + mean}
    if with_mask:
        cells = [*[steps] * description.lattice.time, *description.lattice.shape]
        shares = torch.linspace(0.9, 0.1, batch).view(-1, *[1] * len(cells))
        inputs["present"] = torch.rand(batch, *cells, generator=rng) < shares
        absent = ~inputs["present"].unsqueeze(-1)
        inputs["x"] = description.on_lattice(inputs["x"]).masked_fill(absent, torch.nan).view_as(x)
    if width := model.packs and model.model.stack.d_condition:  # type: ignore[union-attr]
        inputs["condition"] = torch.randn(batch, int(width), generator=rng, dtype=dtype)  # type: ignore[arg-type]
    return inputs


def _require_close(model: ScaledModel, found: Tensor, expected: Tensor) -> None:
    """Rounding grows with the targets' spread."""
    spread = 1 if model.output_scaling is None else model.output_scaling(expected.dtype)[1]
    torch.testing.assert_close(found / spread, expected / spread, rtol=1e-4, atol=1e-4)


def _reason(error: BaseException) -> str:
    while error.__cause__ and not isinstance(error, UsageError):
        error = error.__cause__
    return str(error).strip().partition("\n")[0][:300].removesuffix(".") + "."


@contextmanager
def _quietly() -> Iterator[None]:
    """An attempt that fails prints pages, and the next may succeed."""
    disabled = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            redirect_stdout(io.StringIO()),
            redirect_stderr(io.StringIO()),
        ):
            yield
    finally:
        logging.disable(disabled)
