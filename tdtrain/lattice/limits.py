"""Upper limits on a model's sizes, so that a slip of the finger is refused before it fills the memory."""

from tdtrain.errors import UsageError, require_count

LIMITS = {
    "n_layers": 4096,
    "d_model": 65_536,
    "d_cell": 1024,
    "d_state": 16_384,
    "kernel_size": 16_384,
    "d_conv": 16_384,
    "levels": 24,  # each level doubles the padding
    "taps": 1024,
    "overlap": 64,
    "modes": 16_384,
    "mlp_ratio": 1024,
    "expand": 1024,
}


def require_size(what: str, given: int) -> None:
    """A whole number from 1 up to its limit."""
    require_count(what, given)
    require_within_limit(what, given)


def require_within_limit(what: str, given: float) -> None:
    if not given <= LIMITS[what]:
        raise UsageError(f"{what} may be at most {LIMITS[what]:,}, not {given:,}.")
