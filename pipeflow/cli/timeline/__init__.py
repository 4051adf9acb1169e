"""`pipeflow timeline`: a recorded call as one HTML page that needs nothing else."""

import json
from base64 import b64encode
from hashlib import sha256
from importlib.resources import files
from pathlib import Path
from string import Template

from attrs import asdict

from pipeflow.cli.timeline.chart import chart_of
from pipeflow.observers.disk import owner_only
from pipeflow.observers.frames.reading import read_recording


def write_timeline(recording: Path, page: Path | None) -> Path:
    page = page or recording.with_suffix(".html")
    chart = chart_of(read_recording(recording), recording.name)
    if not _may_replace(page):
        raise ValueError(f"{page} exists and is not a web page: name another file with -o")
    template, style, script = (
        (files(__name__) / name).read_text(encoding="utf-8")
        for name in ("page.html", "style.css", "draw.js")
    )
    html = Template(template).substitute(
        style=style,
        script=script,
        script_hash=b64encode(sha256(script.encode()).digest()).decode(),
        # With no "<", nothing that a caller said can end the element.
        chart=json.dumps(asdict(chart), separators=(",", ":")).replace("<", "\\u003c"),
    )
    with open(page, "wb", opener=owner_only) as file:
        file.write(html.encode())
    return page


def _may_replace(path: Path) -> bool:
    """A page can be drawn again. Anything else may be the only record of a call."""
    if not path.is_file():
        return True
    with path.open("rb") as file:
        return file.read(15).lower() in (b"", b"<!doctype html>")
