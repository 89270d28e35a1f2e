"""Reading tables and grids as panels: labelled series on one calendar."""

from importlib.util import find_spec

from tdtrain.errors import UsageError


def require_extra(extra: str, *modules: str) -> None:
    if lacking := [module for module in modules if not find_spec(module)]:
        raise UsageError(f"This needs {' and '.join(lacking)}: pip install 'tdtrain[{extra}]'.")
