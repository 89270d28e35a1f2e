"""The values in arrays and tables, apart from how they are laid out in memory or in a file."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from tdtrain.runs.file_digests import DISK_BYTES

PIECE_BYTES = 2**24
ROWS_AT_ONCE = 1000
ENCODING = ("_FillValue", "missing_value", "scale_factor", "add_offset", "coordinates", "calendar")
"""Attributes that xarray takes away on reading a file."""


def tensor_parts(tensor: torch.Tensor) -> Iterator[Any]:
    if torch.nn.parameter.is_lazy(tensor):
        return
    if tensor.is_meta or (isinstance(tensor, torch.nn.Parameter) and tensor.requires_grad):
        yield "weights", *tensor.shape  # they start at random, and training changes them
    elif tensor.layout != torch.strided:
        entries = tensor.to_sparse_coo().coalesce()
        yield tuple(tensor.shape), entries.indices(), entries.values()
    else:
        yield from array_parts(
            (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)
        )


def array_parts(array: Any) -> Iterator[Any]:
    """Every value in memory. Of a large array on disk, pieces that are spread over it."""
    yield array.shape, str(array.dtype)
    if isinstance(array, np.ma.MaskedArray):
        yield array.filled(), np.ma.getmaskarray(array)
        return
    if not array.shape:
        array = np.reshape(array[()], 1)
    size, is_on_disk = (
        array.size * array.dtype.itemsize,
        isinstance(array, np.memmap) or not isinstance(array, np.ndarray),
    )
    rows = max(PIECE_BYTES * array.shape[0] // max(size, 1), 1)
    for start in range(0, array.shape[0], rows * max(math.ceil(size / DISK_BYTES) if is_on_disk else 1, 1)):
        piece = np.asarray(array[start : start + rows])
        yield piece.tolist() if piece.dtype.hasobject else piece.tobytes()


def frame_parts(data: Any) -> Iterator[Any]:
    """Of a DataFrame or a Series."""
    frame = data.to_frame() if data.ndim == 1 else data
    yield list(frame.index.names), list(frame.columns)
    for column in (frame.index, *(values for _, values in frame.items())):
        yield str(column.dtype), column.to_numpy()


def xarray_parts(data: Any) -> Iterator[Any]:
    """Alike before it is saved and after it is opened again."""
    dataset = data if hasattr(data, "data_vars") else data.to_dataset(name=data.name or "values")
    for name in sorted(dataset.variables, key=str):
        variable = dataset.variables[name]
        attributes = {
            key: np.ravel(value).tolist() for key, value in variable.attrs.items() if key not in ENCODING
        }
        yield name, variable.dims, variable.shape, attributes
        rows = max(PIECE_BYTES * variable.shape[0] // max(variable.size * 8, 1), 1) if variable.ndim else 0
        for piece in (variable[i : i + rows] for i in range(0, len(variable), rows)) if rows else [variable]:
            yield _in_usual_type(piece.to_numpy())


def table_parts(dataset: Any) -> Iterator[Any]:
    """Of a Hugging Face `Dataset`, whose own fingerprint may be random, or may miss a change."""
    yield len(dataset), str(dataset.features), dataset.format
    room = DISK_BYTES if dataset.cache_files else math.inf
    for rows in dataset.with_format("arrow").iter(ROWS_AT_ONCE):
        yield from (batch.serialize().to_pybytes() for batch in rows.combine_chunks().to_batches())
        if (room := room - rows.nbytes) < 0:
            return


def _in_usual_type(values: np.ndarray) -> bytes | list[str]:
    if values.dtype.kind in "OSUT":
        return values.astype(str).ravel().tolist()
    usual = {"M": "M8[ns]", "m": "m8[ns]", "f": "f8", "c": "c16"}.get(values.dtype.kind, "i8")
    values = values.astype(usual)
    return (np.where(np.isnan(values), np.nan, values) if usual == "f8" else values).tobytes()
