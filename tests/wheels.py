"""Models that their makers publish inside a wheel."""

import hashlib
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import platformdirs


def from_wheel(requirement, member, sha256):
    """The path of a copy of `member`, which is downloaded once."""
    path = platformdirs.user_cache_path("pipeflow-tests", ensure_exists=True) / Path(member).name
    if not (path.is_file() and hashlib.sha256(path.read_bytes()).hexdigest() == sha256):
        with tempfile.TemporaryDirectory() as folder:
            pip = [sys.executable, "-m", "pip", "download", "--no-deps", "--only-binary=:all:"]
            subprocess.run([*pip, "--dest", folder, requirement], check=True)
            with zipfile.ZipFile(next(Path(folder).glob("*.whl"))) as wheel:
                content = wheel.read(member)
        assert hashlib.sha256(content).hexdigest() == sha256, f"{requirement} has another {member}"
        path.write_bytes(content)
    return path
