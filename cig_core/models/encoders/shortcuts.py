"""Faster forms of open_clip's transformer towers that compute the same function.

They skip what the output cannot depend on: in the last block, every token but the pooled one; in a prompt, the words
after its end, and for all but one image, the words before the pseudo-word. A tower that they do not recognise, or
on which they fail to match the stock code, keeps the stock code.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from open_clip import transformer as stock
from torch import Tensor, nn

T = TypeVar("T")
KeysAndValues = tuple[Tensor, Tensor]  # each (B, heads, L, width / heads)

_QUICK = 1.702  # QuickGELU is x·sigmoid(1.702 x), which is silu(1.702 x) / 1.702
_AGREEMENT = {torch.float32: 1e-4, torch.bfloat16: 1e-1}


def prefers_onednn() -> bool:
    """torch's default BLAS leaves AVX-512 unused on AMD's processors, and oneDNN does not. The choice is by processor
    and not by timing, so that a resumed run rounds as it did before."""
    return torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"


def cpu_has_bf16() -> bool:
    """oneDNN offers bfloat16 on every AVX-512 processor, but emulates it on those without the instructions."""
    offered = torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return offered and (not torch.cpu._is_avx512_supported() or torch.cpu._is_avx512_bf16_supported())


class _Linear:
    """scale_out · (scale_in · x Wᵀ + b)"""

    def __init__(
        self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, scale_in: float = 1, scale_out: float = 1
    ) -> None:
        self.weight, self.scale = weight.to(dtype), scale_in * scale_out
        self.bias = (weight.new_zeros(len(weight)) if bias is None else scale_out * bias).to(dtype)
        self.packed = None
        if (
            weight.device.type == "cpu"
            and prefers_onednn()
            and (dtype == torch.float32 or torch.ops.mkldnn._is_mkldnn_bf16_supported())
        ):
            self.packed = torch.ops.mkldnn._reorder_linear_weight((self.scale * weight).to(dtype))

    def __call__(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, x.shape[-1]).to(self.weight.dtype)
        if self.packed is not None and not rows.requires_grad:  # oneDNN's operator has no gradient, and only warns
            out = torch.ops.mkldnn._linear_pointwise(rows, self.packed, self.bias, "none", [], "")
        else:
            out = torch.addmm(self.bias, rows, self.weight.T, alpha=self.scale)
        return out.view(*x.shape[:-1], -1)


class _Block:
    def __init__(self, block: Any, dtype: torch.dtype) -> None:
        attention, activation = block.attn, block.mlp.gelu
        plain = (block.ls_1, block.ls_2, attention.ln_q, attention.ln_k, attention.ln_inner)
        if type(block) is not stock.ResidualAttentionBlock or not all(type(layer) is nn.Identity for layer in plain):
            raise TypeError("not a plain residual block")
        weight, bias, width = attention.in_proj_weight, attention.in_proj_bias, attention.out_proj.in_features
        self.heads, self.norm_1, self.norm_2 = attention.num_heads, block.ln_1, block.ln_2
        self.query = _Linear(weight[:width], bias[:width], dtype)
        self.key_value = _Linear(weight[width:], bias[width:], dtype)
        self.out = _Linear(attention.out_proj.weight, attention.out_proj.bias, dtype)
        quick = type(activation) is stock.QuickGELU
        self.activation = (lambda x: F.silu(x, inplace=not x.requires_grad)) if quick else activation
        self.up = _Linear(block.mlp.c_fc.weight, block.mlp.c_fc.bias, dtype, scale_out=_QUICK if quick else 1)
        self.down = _Linear(block.mlp.c_proj.weight, block.mlp.c_proj.bias, dtype, scale_in=1 / _QUICK if quick else 1)

    def __call__(
        self, x: Tensor, wanted: slice, causal: bool = False, past: KeysAndValues | None = None
    ) -> tuple[Tensor, KeysAndValues]:
        """The new states of the `wanted` tokens. `past` is what earlier tokens, the same for the whole batch, offer."""
        normed = self.norm_1(x)
        keys, values = self.key_value(normed).unflatten(2, (2, self.heads, -1)).permute(2, 0, 3, 1, 4)
        if past is not None:
            keys, values = (
                torch.cat([old.expand(len(x), -1, -1, -1), new], dim=2)
                for old, new in zip(past, (keys, values), strict=True)
            )
        queries = self.query(normed[:, wanted]).unflatten(2, (self.heads, -1)).transpose(1, 2)
        mask = None
        if causal:
            length = keys.shape[2]
            mask = torch.ones(x.shape[1], length, dtype=torch.bool, device=x.device).tril(length - x.shape[1])[wanted]
        attended = F.scaled_dot_product_attention(queries, keys, values, mask)
        x = x[:, wanted] + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.down(self.activation(self.up(self.norm_2(x)))), (keys, values)


_ALL, _FIRST, _LAST = slice(None), slice(0, 1), slice(-1, None)


class VisionShortcut:
    def __init__(self, visual: Any, dtype: torch.dtype) -> None:
        if type(visual) is not stock.VisionTransformer or visual.pool_type != "tok" or visual.attn_pool is not None:
            raise TypeError("not a ViT that pools its class token")
        self.visual, self.blocks = visual, [_Block(block, dtype) for block in visual.transformer.resblocks]
        self.patches = _Linear(visual.conv1.weight.flatten(1), visual.conv1.bias, dtype)

    def __call__(self, images: Tensor) -> Tensor:
        visual, (height, width) = self.visual, self.visual.conv1.kernel_size
        patches = images.unflatten(3, (-1, width)).unflatten(2, (-1, height)).permute(0, 2, 4, 1, 3, 5)
        x = self.patches(patches.flatten(3).flatten(1, 2)).float()
        x = torch.cat([visual.class_embedding.expand(len(x), 1, -1), x], dim=1)
        x = visual.ln_pre(x + visual.positional_embedding)
        for block in self.blocks:
            x, _ = block(x, _FIRST if block is self.blocks[-1] else _ALL)
        return visual.ln_post(x[:, 0]) @ visual.proj


class TextShortcut:
    def __init__(self, transformer: Any, dtype: torch.dtype) -> None:
        self.blocks = [_Block(block, dtype) for block in transformer.resblocks]

    def prefix(self, x: Tensor) -> list[KeysAndValues]:
        """What each block needs to know of the first tokens, (1, L, width)."""
        past = []
        for block in self.blocks:
            x, offered = block(x, _ALL, causal=True)
            past.append(offered)
        return past

    def last(self, x: Tensor, past: list[KeysAndValues]) -> Tensor:
        """(B, L, width), the tokens after the prefix -> (B, width), the last one's final state."""
        for block, offered in zip(self.blocks, past, strict=True):
            x, _ = block(x, _LAST if block is self.blocks[-1] else _ALL, causal=True, past=offered)
        return x[:, 0]


@torch.no_grad()
def if_faithful(make: Callable[[], T], run: Callable[[T], Tensor], expected: Tensor, dtype: torch.dtype) -> T | None:
    """The shortcut, if it can be made and gives `expected`, the stock code's output in float32."""
    try:
        shortcut = make()
        error = (run(shortcut) - expected).norm() / expected.norm()
    except (TypeError, AttributeError, RuntimeError):  # a layer or a shape that it does not know
        return None
    return shortcut if error < _AGREEMENT[dtype] else None
