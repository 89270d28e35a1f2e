"""Objects of the user's that a run keeps as a pickle, which may hold parts of an earlier release."""

import io
import pickle
from typing import Any

from tdtrain.compose import Composition, Flatten
from tdtrain.compose.blocks import ResidualBlock
from tdtrain.lattice.geometry import Lattice
from tdtrain.mixers.encodings import Encoding
from tdtrain.models.fno import FNO
from tdtrain.models.lattice_model import LatticeModel
from tdtrain.models.positions import AddedPositions
from tdtrain.models.regridding import Regridding
from tdtrain.models.unet import UNet

MOVED = {
    ("tdtrain.mixers.autocast", "Linear"): ("tdtrain.ops", "Linear"),
    ("tdtrain.compose.stack", "MLP"): ("tdtrain.compose.blocks", "MLP"),
    ("tdtrain.compose.stack", "ResidualBlock"): ("tdtrain.compose.blocks", "ResidualBlock"),
}
ONE_PLAIN_SCALE = {"coarser": (), "comes_back": True, "drop_path": 0.0}


def loads(data: bytes) -> Any:
    unpickler = _Unpickler(io.BytesIO(data))
    loaded = unpickler.load()
    for part in unpickler.memo.copy().values():
        for name, value in _gained(part).items():
            if not hasattr(part, name):
                vars(part)[name] = value
    return loaded


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return super().find_class(*MOVED.get((module, name), (module, name)))


def _gained(part: Any) -> dict[str, Any]:
    """The attributes that its class has gained, with the values for what it did before."""
    match part:
        case Lattice():
            return {"periodic": ()}
        case AddedPositions():
            return {"other_shape": "finer"}
        case LatticeModel():
            return {"other_shape": "finer", "tubelets": None, "to_steps": None, "_geometry": None}
        case Composition():
            scan = {"scan": "raster"} if isinstance(part, Flatten) else {}
            tables = {"tables": [getattr(part, "layout", None)]}
            return ONE_PLAIN_SCALE | {"d_condition": 0, "conditioning": None} | scan | tables
        case ResidualBlock():
            return {"modulation": None}
        case Encoding():
            return {"extents": part.sizes}
        case FNO() | UNet():
            return {"other_shape": "finer" if isinstance(part, FNO) else "larger", "mask_channel": False}
        case Regridding():
            splines = dict(part.named_buffers())
            return {"weights": {way: [splines[n] for n in splines if way in n] for way in ("there", "back")}}
    return {}
