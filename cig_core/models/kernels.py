"""Matrix products by the fastest means that the processor offers, for frozen weights, with the input's gradient."""

from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

SMALLEST_TUNED_WEIGHT = 256 * 256  # below this many entries, calling oneDNN costs more than it saves


def prefers_onednn() -> bool:
    """torch's default BLAS leaves AVX-512 unused on AMD's processors, and oneDNN does not. The choice is by processor
    and not by timing, so that a resumed run rounds as it did before."""
    return torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"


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


def _onednn(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(rows.contiguous(), weight, bias, "none", [], "")


class Linear:
    """scale_out · (scale_in · x Wᵀ + b), with W laid out once as oneDNN likes it."""

    def __init__(
        self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, scale_in: float = 1, scale_out: float = 1
    ) -> None:
        self.dtype, self.scale = dtype, scale_in * scale_out
        self.bias = (weight.new_zeros(len(weight)) if bias is None else scale_out * bias).to(dtype)
        supported = dtype == torch.float32 or (prefers_onednn() and torch.ops.mkldnn._is_mkldnn_bf16_supported())
        self.on_onednn = weight.device.type == "cpu" and prefers_onednn() and supported
        self.weight = weight if self.on_onednn else weight.to(dtype)

    @cached_property
    def packed(self) -> Tensor:
        return self._pack(self.weight)

    @cached_property
    def packed_transpose(self) -> Tensor:
        return self._pack(self.weight.T)

    def _pack(self, weight: Tensor) -> Tensor:
        scaled = weight if self.scale == 1 else self.scale * weight
        return torch.ops.mkldnn._reorder_linear_weight(scaled.to(self.dtype).contiguous())

    def __call__(self, x: Tensor) -> Tensor:
        if not self.on_onednn and self.scale == 1:
            return F.linear(x.to(self.dtype), self.weight, self.bias)
        rows = x.reshape(-1, x.shape[-1]).to(self.dtype)
        if not self.on_onednn:
            out = torch.addmm(self.bias, rows, self.weight.T, alpha=self.scale)
        elif rows.requires_grad:
            out = _Product.apply(rows, self.packed, self.packed_transpose, self.bias)
        else:
            out = _onednn(rows, self.packed, self.bias)
        return out.view(*x.shape[:-1], -1)

    def then_gelu(self, x: Tensor, approximate: str) -> Tensor:
        """GELU of the output. oneDNN applies it while each tile is still in the registers."""
        if not self.on_onednn or x.requires_grad:
            return F.gelu(self(x), approximate=approximate)
        rows = x.reshape(-1, x.shape[-1]).to(self.dtype).contiguous()
        out = torch.ops.mkldnn._linear_pointwise(rows, self.packed, self.bias, "gelu", [], approximate)
        return out.view(*x.shape[:-1], -1)


class _Product(torch.autograd.Function):
    """oneDNN's operator has no gradient of its own, and only warns. The gradient is the product with the transpose."""

    @staticmethod
    def forward(context: Any, rows: Tensor, weight: Tensor, transpose: Tensor, bias: Tensor | None) -> Tensor:
        context.weight, context.transpose = weight, transpose
        return _onednn(rows, weight, bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return _Product.apply(gradient, context.transpose, context.weight, None), None, None, None


class OneDnnProducts(TorchFunctionMode):
    """Within it, this thread's large float32 linear layers with frozen weights run on oneDNN, in any architecture."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is F.linear and len(args) == 3 and self._suits(*args):
            x, weight, bias = args
            return _Product.apply(x.reshape(-1, x.shape[-1]), weight, weight.T, bias).view(*x.shape[:-1], -1)
        return function(*args, **(kwargs or {}))

    @staticmethod
    def _suits(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
        frozen = not weight.requires_grad and (bias is None or not bias.requires_grad)
        large = weight.ndim == 2 and weight.numel() >= SMALLEST_TUNED_WEIGHT and x.numel() > 0
        return frozen and large and x.is_cpu and x.dtype == weight.dtype == torch.float32
