"""Gives each agent a SQLite file of its own. An agent is known by its source files."""

import inspect
import logging
import os
import sys
import tempfile
from contextlib import suppress
from hashlib import sha256
from pathlib import Path

from platformdirs import user_data_path

logger = logging.getLogger("pipeflow.memory")


def default_path() -> Path:
    sources = _agents_sources()
    agent, name = "\n".join(map(str, sources)), sources[0].stem
    folder = user_data_path("pipeflow", appauthor=False)
    digest = sha256(os.fsencode(agent)).hexdigest()[:12]
    own, unnamed = folder / f"memory-{name}-{digest}.sqlite3", folder / "memory.sqlite3"
    if unnamed.exists() and not own.exists() and _claim(unnamed, agent):
        return unnamed
    return own


def _agents_sources() -> list[Path]:
    """Those of all the functions that led here, outermost first: agents may share any of them."""
    frame = inspect.currentframe()
    sources, its_package = list[str](), None
    while frame := frame and frame.f_back:
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        file = frame.f_globals.get("__file__") or ""
        if package == "contextlib" or (package == "pipeflow" and its_package is None):
            continue
        if its_package not in (None, package) and _is_library(package, file):
            break  # this is what runs the agent, or imports it
        its_package = package
        if file and file not in sources:
            sources.insert(0, file)
    return [Path(each).resolve() for each in sources or [""]]  # a notebook has only its folder


def _is_library(package: str, file: str) -> bool:
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(Path(file).parts)
    return is_installed or package in ("pipeflow", "trio") or package in sys.stdlib_module_names


def _claim(database: Path, agent: str) -> bool:
    """All agents once shared this file. It does not say whose it is, so the first to ask has it."""
    owner = database.with_suffix(".owner")
    if not owner.exists():
        # Linked into place, so that workers which start together never read half of it.
        with tempfile.NamedTemporaryFile(dir=database.parent) as draft, suppress(FileExistsError):
            draft.write(os.fsencode(agent))
            draft.flush()
            owner.hardlink_to(draft.name)
            logger.warning("%s now belongs to %s alone, as %s records", database, agent, owner.name)
    return owner.read_bytes().strip() == os.fsencode(agent)
