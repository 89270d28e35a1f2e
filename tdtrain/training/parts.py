"""A user's own class, named as `file.py:Class`."""

import hashlib
import importlib.util
import inspect
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from tdtrain.errors import UsageError, require_choice


class UserPart(NamedTuple):
    file: Path
    name: str
    """Empty if the file defines just one class of the kind wanted."""

    @classmethod
    def parse(cls, spec: str) -> "UserPart | None":
        """None for a built-in's name."""
        file, _, name = (spec, "", "") if spec.endswith(".py") else spec.rpartition(":")
        return cls(Path(file).expanduser(), name) if file.endswith(".py") else None

    def __str__(self) -> str:
        return f"{self.file}:{self.name}" if self.name else str(self.file)

    def source(self) -> bytes:
        if not self.file.is_file():
            raise UsageError(f"There is no file {self.file}. Name your own part as path/to/file.py:Class.")
        return self.file.read_bytes()

    def stored(self) -> "UserPart":
        """Where a run folder keeps it. The digest holds files of one name apart."""
        return UserPart(Path("code", f"{self.file.stem}_{self._digest()}.py"), self.name)

    def load(self, base: type) -> Callable[..., Any]:
        """Run the file, and return its subclass of `base`, or the named function that builds one."""
        module = self._module()
        own = [
            name
            for name, value in vars(module).items()
            if inspect.isclass(value) and issubclass(value, base) and value.__module__ == module.__name__
        ]
        if not self.name and len(own) != 1:
            found = ", ".join(own) or "none"
            raise UsageError(f"Name one {base.__name__} class, as {self.file}:Class. The file has: {found}.")
        name = self.name or own[0]
        if not inspect.isfunction(getattr(module, name, None)):
            require_choice(f"{base.__name__} class in {self.file}", name, own)
        return getattr(module, name)

    def _digest(self) -> str:
        return hashlib.blake2b(self.source(), digest_size=4).hexdigest()

    def _module(self) -> ModuleType:
        name = f"tdtrain_user_{self._digest()}"
        if name not in sys.modules:
            spec = importlib.util.spec_from_file_location(name, self.file)
            assert spec is not None
            sys.modules[name] = module = importlib.util.module_from_spec(spec)
            try:
                exec(compile(self.source(), self.file, "exec"), vars(module))  # leaves no __pycache__ behind
            except BaseException:
                del sys.modules[name]
                raise
        return sys.modules[name]
