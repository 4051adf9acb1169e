"""Build hook that puts Silero's VAD model, and its licence, in the package.

The makers publish the model in a wheel that depends on torch, which pipeflow has no use for.
So the build takes two files from that wheel, and the repository holds no weights. It also rewires
the model's convolutions, which makes a batch of calls three times cheaper with the same results.
"""

import hashlib
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path
from typing import Any

import onnx
from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from onnx.helper import get_node_attr_value, make_node, make_tensor

VERSION = "6.3"
MODEL, LICENSE = "silero_vad.onnx", "LICENSE"
MEMBERS = {
    MODEL: (
        f"silero_vad/data/{MODEL}",
        "f6f4407b41e05e277e7f5cfd9b9ae957b1dfe763c6076a934734c0b448e09b31",
    ),
    LICENSE: (
        f"silero_vad-{VERSION}.dist-info/licenses/{LICENSE}",
        "2e63e9a38b6e8fc0c7bc37ce174caca1862870856c6daf5697cfb785e925520b",
    ),
}


class SileroWeightsHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        # Written to the source tree, where an editable install finds them too.
        folder = Path(self.root, "pipeflow", "audio", "weights")
        stamp = folder / "built.sha256"
        if stamp.is_file() and stamp.read_text() == fingerprint(folder):
            return
        files = download()
        folder.mkdir(exist_ok=True)
        (folder / LICENSE).write_bytes(files[LICENSE])
        model = onnx.load_from_string(files[MODEL])
        convolve_batches_at_once(model.graph)
        onnx.save(model, folder / MODEL)
        stamp.write_text(fingerprint(folder))


def fingerprint(folder: Path) -> str:
    """Changes with this script, and with any damage to what it wrote."""
    paths = [Path(__file__), *(folder / name for name in MEMBERS)]
    return hashlib.sha256(
        b"".join(path.read_bytes() for path in paths if path.exists())
    ).hexdigest()


def download() -> dict[str, bytes]:
    with tempfile.TemporaryDirectory() as folder:
        pip = [sys.executable, "-m", "pip", "download", "--no-deps", "--only-binary=:all:"]
        subprocess.run([*pip, "--dest", folder, f"silero-vad=={VERSION}"], check=True)
        [path] = Path(folder).glob("*.whl")
        with zipfile.ZipFile(path) as wheel:
            files = {name: wheel.read(member) for name, (member, _) in MEMBERS.items()}
    for name, (member, sha256) in MEMBERS.items():
        if hashlib.sha256(files[name]).hexdigest() != sha256:
            raise RuntimeError(f"{member} in silero-vad {VERSION} has the wrong SHA-256")
    return files


def convolve_batches_at_once(graph: onnx.GraphProto) -> None:
    """onnxruntime convolves a batch row by row, and here a row is at most four steps long.

    So each convolution is given one picture, with a line for each row, and a kernel one line high.
    """
    nodes = []
    for node in graph.node:
        for branch in node.attribute:  # there is one for each sample rate
            if branch.HasField("g"):
                convolve_batches_at_once(branch.g)
        nodes += as_picture(node) if node.op_type == "Conv" else [node]
    graph.CopyFrom(
        onnx.helper.make_graph(nodes, graph.name, graph.input, graph.output, graph.initializer)
    )


def as_picture(conv: onnx.NodeProto) -> list[onnx.NodeProto]:
    (rows, kernel, *bias), [output] = conv.input, conv.output
    [stride], [before, after] = (get_node_attr_value(conv, name) for name in ("strides", "pads"))
    nodes = []

    def step(operator: str, *inputs: str, **options: Any) -> str:
        nodes.append(make_node(operator, inputs, [name := f"{output}/{len(nodes)}"], **options))
        return name

    def axis(number: int) -> str:
        return step("Constant", value=make_tensor("", onnx.TensorProto.INT64, [1], [number]))

    picture = step("Unsqueeze", step("Transpose", rows, perm=[1, 0, 2]), axis(0))
    kernel = step("Unsqueeze", kernel, axis(2))
    picture = step("Conv", picture, kernel, *bias, strides=[1, stride], pads=[0, before, 0, after])
    lines = step("Squeeze", picture, axis(0))
    return [*nodes, make_node("Transpose", [lines], [output], perm=[1, 0, 2])]
