"""Finds what `module:name` or `file.py:name` stands for."""

import importlib
import sys
from pathlib import Path
from types import ModuleType

from pipeflow.extras import MissingExtraError


class BrokenModuleError(ImportError):
    """The user's module raised the cause, whose traceback they will need."""


def load_target(target: str) -> object:
    """The name defaults to `agent`. Modules are looked for in the current folder first."""
    source, _, name = target.partition(":")
    sys.path.insert(0, str(Path.cwd()))
    module = _import_file(Path(source)) if source.endswith(".py") else _import(source)
    if not hasattr(module, name := name or "agent"):
        raise ValueError(f"{source} has nothing named {name!r}: name the agent as {source}:NAME")
    return getattr(module, name)


def _import_file(path: Path) -> ModuleType:
    """As when Python runs a file, its neighbours can be imported."""
    if not path.is_file():
        raise ValueError(f"there is no file {path}")
    sys.path.insert(0, str(path.resolve().parent))
    return _import(path.resolve().stem)


def _import(name: str) -> ModuleType:
    if not all(part.replace("-", "_").isidentifier() for part in name.split(".")):
        raise ValueError(f"{name!r} is neither a module's name nor a .py file")
    if name in sys.modules and Path(sys.path[0], f"{name}.py").is_file():
        raise ValueError(f"rename {name}.py: Python has already loaded another module of that name")
    try:
        return importlib.import_module(name)
    except MissingExtraError:
        raise
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            raise ValueError(f"there is no module {name!r} in {Path.cwd()} or installed") from None
        trace = error.__traceback__
        while trace and trace.tb_frame.f_code.co_name != "<module>":
            trace = trace.tb_next
        raise BrokenModuleError(f"importing {name} failed") from error.with_traceback(trace)
