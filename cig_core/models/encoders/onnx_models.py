"""An image encoder in an ONNX file. It is a black box: it has no gradients."""

import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from google.protobuf.message import Message
from torch import Tensor, nn

from cig_core.data.preprocessing import Preprocessing
from cig_core.digests import file_digest
from cig_core.errors import InputError, refusing
from cig_core.models.encoders import Encoder, EncoderSpec

_TYPES = {"tensor(float)": np.float32, "tensor(float16)": np.float16}
_LARGEST_ROUNDING = 1e-5


class _Graph(nn.Module):
    def __init__(self, path: Path, output: str | None) -> None:
        super().__init__()
        with refusing("an ONNX file needs the onnxruntime and onnx packages"):
            import onnx
            import onnxruntime
        with refusing(f"{path}: not a model that onnxruntime can load"):
            self.session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
            parts = list(_messages(onnx.load(path, load_external_data=False)))
        inputs, self.output = self.session.get_inputs(), _embedding_output(path, self.session.get_outputs(), output)
        self.input = inputs[0]
        if (
            len(inputs) != 1
            or len(self.input.shape) != 4
            or self.input.shape[1] != 3
            or self.input.type not in _TYPES
            or len(self.output.shape) != 2
        ):
            found = ", ".join(f"{each.name} {each.shape}" for each in inputs)
            raise InputError(
                f"{path} should map float images (B, 3, S, S) to (B, d), but maps {found} to {self.output.shape}. "
                "Wrap it in a --retriever, as examples/onnx_retriever.py does"
            )
        self.fixed_batch = self.input.shape[0] if isinstance(self.input.shape[0], int) else None
        # Dynamic quantisation takes its scale from the whole batch.
        self.one_at_a_time = any("DynamicQuantize" in part.op_type for part in parts if type(part) is onnx.NodeProto)
        tensors = (part for part in parts if type(part) is onnx.TensorProto)
        external = {entry.value for tensor in tensors for entry in tensor.external_data if entry.key == "location"}
        self.register_buffer("checksum", torch.tensor(list(_checksum(path, external))))

    def forward(self, images: Tensor) -> Tensor:
        outputs = []
        for part in images.detach().cpu().split(1 if self.one_at_a_time else self.fixed_batch or len(images)):
            filled = np.resize(part.numpy(), (self.fixed_batch or len(part), *part.shape[1:]))
            feed = {self.input.name: filled.astype(_TYPES[self.input.type])}
            outputs.append(self.session.run([self.output.name], feed)[0][: len(part)])
        return torch.from_numpy(np.concatenate(outputs)).to(images.device)

    def mixes_its_batch(self, size: int) -> bool:
        """Whether a picture's embedding changes with its neighbours, which are fainter and bolder than it."""
        noise = torch.randn(3, 3, size, size, generator=torch.Generator().manual_seed(0))
        images = 0.5 + torch.tensor([0.2, 0.02, 2.0]).view(3, 1, 1, 1) * noise
        together, alone = self(images).double(), torch.cat([self(image[None]) for image in images]).double()
        return bool(((together - alone).norm(dim=1) > _LARGEST_ROUNDING * alone.norm(dim=1)).any())


def _embedding_output(path: Path, outputs: list[Any], wanted: str | None) -> Any:
    by_name = {each.name: each for each in outputs}
    first = outputs[0]
    only_vector = [each.name for each in outputs if len(each.shape) == 2] == [first.name]
    if wanted is None and (len(outputs) == 1 or (only_vector and "logit" not in first.name.lower())):
        return first
    if wanted not in by_name:
        listed = ", ".join(f"{each.name} {each.shape}" for each in outputs[:10])
        raise InputError(f"{path} has the outputs {listed}; name the embedding with --onnx-output")
    return by_name[wanted]


def _messages(message: Any) -> Iterator[Any]:
    """Every part of a graph, down to the tensors of its nested graphs."""
    yield message
    for field, value in message.ListFields():
        if field.message_type is not None:
            for each in [value] if isinstance(value, Message) else value:
                yield from _messages(each)


def _checksum(path: Path, external: set[str]) -> bytes:
    """Of the graph, the files named after it, and the files of weights that it names."""
    namesakes = {each for each in path.parent.iterdir() if each.name.startswith(path.name) and each.is_file()}
    files = sorted(namesakes | {path.parent / name for name in external})
    return hashlib.sha256(b"".join(bytes.fromhex(file_digest(file)) for file in files)).digest()


def load(spec: EncoderSpec) -> Encoder:
    """The graph takes pixels on the [0, 1] scale, unless the user gives a mean and a standard deviation."""
    spec.refuse_any("pooling")
    if spec.pretrained or spec.precision != "float32":
        raise InputError("an ONNX file has its own weights and precision; leave out --pretrained and --precision")
    graph = _Graph(Path(spec.name), spec.output)
    fixed = [side for side in graph.input.shape[2:] if isinstance(side, int)]
    if len(set(fixed)) > 1:
        raise InputError(f"{spec.name} takes {fixed[0]}×{fixed[1]} images; only square inputs are supported")
    size = fixed[0] if fixed else spec.size
    if size is None or spec.size not in (None, size):
        raise InputError(
            f"{spec.name} takes {size} pixels" if size else f"{spec.name} takes any size; give --image-size"
        )
    with refusing(f"{spec.name} could not embed a picture"):
        graph.one_at_a_time = graph.one_at_a_time or graph.mixes_its_batch(size)
    encoder = Encoder(spec, graph, Preprocessing(size), [0.0], [1.0])
    encoder.variant = "" if graph.output.name == graph.session.get_outputs()[0].name else graph.output.name
    encoder.facts = {
        "library": "onnxruntime",
        "output": graph.output.name,
        "preprocessing from": "cig-audit's defaults, since an ONNX file does not record it",
    }
    if graph.one_at_a_time:
        encoder.facts["batches"] = "one picture at a time, since the graph mixes the pictures of a batch"
    return encoder
