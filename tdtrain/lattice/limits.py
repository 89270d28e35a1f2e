"""Checks of a model's arguments. Upper limits refuse a slip of the finger before it fills the memory."""

from numbers import Real

from tdtrain.errors import UsageError, require_count

LIMITS = {
    "n_layers": 4096,
    "d_model": 65_536,
    "d_condition": 65_536,
    "time_patch": 1024,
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
    "growth": 4,
    "dropout": 1,
    "drop_path": 1,
    "norm_eps": 1,
    "position_scale": 10**6,
}


def require_size(what: str, given: int) -> None:
    """A whole number from 1 up to its limit."""
    require_count(what, given)
    require_number(what, given)


def require_number(what: str, given: float, least: float = 0) -> None:
    """Any number from `least` up to its limit."""
    if isinstance(given, bool) or not isinstance(given, Real) or not given >= least:
        raise UsageError(f"{what} must be a number of at least {least}, not {given!r}.")
    if given > LIMITS[what]:
        raise UsageError(f"{what} may be at most {LIMITS[what]:,}, not {given:,}.")


def require_flags(**given: object) -> None:
    for what, flag in given.items():
        if not isinstance(flag, bool):
            raise UsageError(f"{what} must be true or false, not {flag!r}.")
