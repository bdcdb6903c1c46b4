"""An image encoder in an ONNX file. It is a black box: it has no gradients."""

import hashlib
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from cig_core.data.preprocessing import Preprocessing
from cig_core.errors import InputError
from cig_core.models.encoders.base import Encoder

_TYPES = {"tensor(float)": np.float32, "tensor(float16)": np.float16}


class _Graph(nn.Module):
    def __init__(self, path: Path) -> None:
        super().__init__()
        try:
            import onnxruntime

            self.session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
        except ImportError as error:
            raise InputError("an ONNX file needs the onnxruntime package") from error
        except Exception as error:  # onnxruntime has a type for each cause
            raise InputError(f"{path}: not a model that onnxruntime can load ({error})") from error
        inputs, output = self.session.get_inputs(), self.session.get_outputs()[0]
        self.input = inputs[0]
        if (
            len(inputs) != 1
            or len(self.input.shape) != 4
            or self.input.shape[1] != 3
            or self.input.type not in _TYPES
            or len(output.shape) != 2
        ):
            found = ", ".join(f"{each.name} {each.shape}" for each in inputs)
            raise InputError(
                f"{path} should map float images (B, 3, S, S) to (B, d), but maps {found} to {output.shape}. "
                "Wrap it in a --retriever, as examples/onnx_retriever.py does"
            )
        self.fixed_batch = self.input.shape[0] if isinstance(self.input.shape[0], int) else None
        # Weights may lie beside the graph, in files named after it.
        files = sorted(each for each in path.parent.iterdir() if each.name.startswith(path.name) and each.is_file())
        checksum = hashlib.sha256(b"".join(hashlib.sha256(file.read_bytes()).digest() for file in files)).digest()
        self.register_buffer("checksum", torch.tensor(list(checksum)))

    def forward(self, images: Tensor) -> Tensor:
        outputs = []
        for part in images.detach().cpu().split(self.fixed_batch or len(images)):
            filled = np.resize(part.numpy(), (self.fixed_batch or len(part), *part.shape[1:]))
            outputs.append(
                self.session.run(None, {self.input.name: filled.astype(_TYPES[self.input.type])})[0][: len(part)]
            )
        return torch.from_numpy(np.concatenate(outputs)).to(images.device)


def load(name: str, pretrained: str | None, size: int | None, device: torch.device, precision: str) -> Encoder:
    """The graph takes pixels on the [0, 1] scale, so mean and std belong inside it."""
    if pretrained or precision != "float32":
        raise InputError("an ONNX file has its own weights and precision; leave out --pretrained and --precision")
    graph = _Graph(Path(name))
    own = graph.input.shape[-1] if isinstance(graph.input.shape[-1], int) else None
    if not (side := own or size) or size not in (None, side):
        raise InputError(f"{name} takes {own} pixels" if own else f"{name} takes any size; give --image-size")
    return Encoder(graph, graph, Preprocessing(side), [0.0], [1.0], device, precision)
