"""Build hook that puts Silero's VAD model, and its licence, in the package.

The makers publish the model in a wheel that depends on torch, which pipeflow has no use for.
So the build takes two files from that wheel, and the repository holds no weights.
"""

import hashlib
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

VERSION = "6.3"
SHA256_BY_MEMBER = {
    "silero_vad/data/silero_vad.onnx": (
        "f6f4407b41e05e277e7f5cfd9b9ae957b1dfe763c6076a934734c0b448e09b31"
    ),
    f"silero_vad-{VERSION}.dist-info/licenses/LICENSE": (
        "2e63e9a38b6e8fc0c7bc37ce174caca1862870856c6daf5697cfb785e925520b"
    ),
}


class SileroWeightsHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        # Written to the source tree, where an editable install finds them too.
        folder = Path(self.root, "pipeflow", "audio", "weights")
        targets = {member: folder / Path(member).name for member in SHA256_BY_MEMBER}
        if all(p.is_file() and is_intact(m, p.read_bytes()) for m, p in targets.items()):
            return
        folder.mkdir(exist_ok=True)
        for member, content in download().items():
            if not is_intact(member, content):
                raise RuntimeError(f"{member} in silero-vad {VERSION} has the wrong SHA-256")
            targets[member].write_bytes(content)


def is_intact(member: str, content: bytes) -> bool:
    return hashlib.sha256(content).hexdigest() == SHA256_BY_MEMBER[member]


def download() -> dict[str, bytes]:
    with tempfile.TemporaryDirectory() as folder:
        pip = [sys.executable, "-m", "pip", "download", "--no-deps", "--only-binary=:all:"]
        subprocess.run([*pip, "--dest", folder, f"silero-vad=={VERSION}"], check=True)
        [path] = Path(folder).glob("*.whl")
        with zipfile.ZipFile(path) as wheel:
            return {member: wheel.read(member) for member in SHA256_BY_MEMBER}
