"""Runs single modules of some other vLLM, unchanged, without the rest of that vLLM or a GPU."""

import builtins
import itertools
import sys
import types
from unittest.mock import MagicMock

_ABSENT = ("vllm", "aiter", "mori")
_serial = itertools.count()


class Loader:
    """Modules whose names start with `real` come from `package`. What they import from the rest
    of vLLM, AITER or MoRI is looked up by name in `stand_ins`, and is otherwise a mock."""

    def __init__(self, package, real, stand_ins):
        self._package, self._real = package, real
        self._modules = {}
        self._rest = MagicMock(**stand_ins)

    def load(self, name):
        if name not in self._modules:
            path = self._package.parent / f"{name.replace('.', '/')}.py"
            module = self._modules[name] = types.ModuleType(f"loaded{next(_serial)}")
            sys.modules[module.__name__] = module  # Dataclasses and msgspec look there.
            module.__builtins__ = vars(builtins) | {"__import__": self._import}
            exec(compile(path.read_bytes(), path, "exec"), vars(module))
        return self._modules[name]

    def _import(self, name, globals=None, locals=None, fromlist=(), level=0):
        if name.startswith(self._real):
            return self.load(name)
        if level or name.partition(".")[0] in _ABSENT:
            return self._rest
        return __import__(name, globals, locals, fromlist, level)


class AnyBase:
    def __class_getitem__(cls, _):
        return cls
