"""What every image encoder offers."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

import torch
from torch import Tensor, nn

from cig_core.data.preprocessing import Preprocessing
from cig_core.digests import digest, module_digest


class Encoder:
    """A frozen image network behind its normalisation, so that it takes pixels on the [0, 1] scale."""

    reads_text = False

    def __init__(
        self,
        module: nn.Module,
        forward: Callable[[Tensor], Tensor],
        preprocessing: Preprocessing,
        mean: Sequence[float],
        std: Sequence[float],
        device: torch.device,
        precision: str,
    ) -> None:
        self.module = module.eval().requires_grad_(False).to(device)
        self.preprocessing, self.device, self.precision = preprocessing, device, precision
        self.mean, self.std = (torch.tensor(values, device=device).view(-1, 1, 1) for values in (mean, std))
        self.dtype = torch.bfloat16 if precision == "bf16" else torch.float32
        self._forward = forward
        self._digest: str | None = None

    def autocast(self) -> AbstractContextManager[object]:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.precision == "bf16")

    def encode_image(self, images: Tensor) -> Tensor:
        """(B, 3, S, S) -> (B, d) float32, not normalised."""
        return self._encode(torch.addcmul(-self.mean / self.std, images, 1 / self.std))

    def _encode(self, normalised: Tensor) -> Tensor:
        with self.autocast():
            return self._forward(normalised).float()

    def encode_text(self, texts: Sequence[str]) -> Tensor:
        raise NotImplementedError("this encoder has no text tower")

    def truncates(self, text: str) -> bool:
        return False

    def load_weights(self, weights: dict[str, Tensor]) -> None:
        self.module.load_state_dict(weights)
        self._digest = None

    def digest(self) -> str:
        if self._digest is None:  # the layers' names tell GELU from QuickGELU, which the weights do not
            layers = [type(layer).__name__ for layer in self.module.modules()]
            self._digest = digest(module_digest(self.module), layers, self.mean.tolist(), self.std.tolist())
        return self._digest
