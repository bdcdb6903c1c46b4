"""What a processor is good at, and faster operators for any network where torch's own choice is slow."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_SMALLEST_TUNED_WEIGHT = 256 * 256  # below this many entries, calling oneDNN costs more than it saves


def cpu_has_bf16() -> bool:
    """oneDNN offers bfloat16 on every AVX-512 processor, but emulates it on those without the instructions."""
    offered = torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return offered and (not torch.cpu._is_avx512_supported() or torch.cpu._is_avx512_bf16_supported())


def arithmetic_details(device: torch.device) -> dict[str, str]:
    """Measured, since a driver's variable or a user's own code can turn on TF32 behind our settings."""
    value, identity = 1 + 2**-20, torch.eye(256, device=device)  # TF32 and bfloat16 round it to 1
    rows = torch.full((256, 256), value, device=device)
    products = (rows @ identity, F.conv2d(rows.view(1, 256, 16, 16), identity.view(256, 256, 1, 1)))
    if all(bool((product.float() == value).all()) for product in products):
        return {"TF32": "off"} if device.type == "cuda" else {}
    return {"TF32": "on: float32 products are rounded to fewer bits"}


def prefers_onednn(module: nn.Module) -> bool:
    """torch's default BLAS leaves AVX-512 unused on AMD's processors, and oneDNN does not. The choice is by processor
    and not by timing, so that a resumed run rounds as it did before."""
    has_avx512 = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
    layers = (layer for layer in module.modules() if isinstance(layer, nn.Linear))
    return has_avx512 and any(layer.weight.numel() >= _SMALLEST_TUNED_WEIGHT for layer in layers)


class OneDnnProducts(TorchFunctionMode):
    """Within it, this thread runs large float32 linear layers with frozen weights on oneDNN."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is F.linear and len(args) == 3 and self._suits(*args):
            x, weight, bias = args
            rows = x.reshape(-1, x.shape[-1]).to_mkldnn()
            return F.linear(rows, weight, bias).to_dense().view(*x.shape[:-1], -1)
        return function(*args, **(kwargs or {}))

    @staticmethod
    def _suits(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
        frozen = not weight.requires_grad and (bias is None or not bias.requires_grad)
        large = weight.ndim == 2 and weight.numel() >= _SMALLEST_TUNED_WEIGHT and x.numel() > 0
        return frozen and large and x.is_cpu and x.dtype == weight.dtype == torch.float32
