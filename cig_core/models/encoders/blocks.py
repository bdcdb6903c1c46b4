"""A transformer block that computes only the tokens asked for. Every library's shortcuts are made of it."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cig_core.models.kernels import Linear

T = TypeVar("T")
KeysAndValues = tuple[Tensor, Tensor]  # each (B, heads, L, width / heads)
Layer = Callable[[Tensor], Tensor]

ALL, LAST = slice(None), slice(-1, None)

_QUICK = 1.702  # QuickGELU is x·sigmoid(1.702 x), which is silu(1.702 x) / 1.702
_AGREEMENT = {torch.float32: 1e-4, torch.bfloat16: 1e-1}


def mlp(up: nn.Linear, activation: Layer, down: nn.Linear, dtype: torch.dtype) -> Layer:
    first, second = Linear(up.weight, up.bias, dtype), Linear(down.weight, down.bias, dtype)
    return lambda x: second(activation(first(x)))


def gelu_mlp(up: nn.Linear, approximate: str, down: nn.Linear, dtype: torch.dtype) -> Layer:
    first, second = Linear(up.weight, up.bias, dtype), Linear(down.weight, down.bias, dtype)
    return lambda x: second(first.then_gelu(x, approximate))


def quick_gelu_mlp(up: nn.Linear, down: nn.Linear, dtype: torch.dtype) -> Layer:
    first = Linear(up.weight, up.bias, dtype, scale_out=_QUICK)
    second = Linear(down.weight, down.bias, dtype, scale_in=1 / _QUICK)
    return lambda x: second(F.silu(first(x), inplace=not x.requires_grad))


def attention_by_products(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None) -> Tensor:
    """In bfloat16 on a CPU, this is twice as fast as torch's fused attention, and its gradient three times."""
    scores = (queries / math.sqrt(queries.shape[-1])) @ keys.transpose(2, 3)
    if mask is not None:
        scores = scores.masked_fill(~mask, -math.inf)
    return scores.softmax(dim=-1) @ values


@dataclass(frozen=True)
class Block:
    heads: int
    norm_1: Layer
    query: Linear
    key_value: Linear
    out: Linear
    norm_2: Layer
    mlp: Layer
    attention: Callable[[Tensor, Tensor, Tensor, Tensor | None], Tensor] = F.scaled_dot_product_attention

    def __call__(
        self, x: Tensor, wanted: slice = ALL, causal: bool = False, past: KeysAndValues | None = None
    ) -> tuple[Tensor, KeysAndValues]:
        """The new states of the `wanted` tokens. `past` is what earlier tokens, the same for the whole batch, offer."""
        normed = self.norm_1(x).to(self.query.dtype)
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
        attended = self.attention(queries, keys, values, mask)
        return self._after_attention(x[:, wanted], attended.transpose(1, 2).flatten(2)), (keys, values)

    def first_token(self, x: Tensor) -> Tensor:
        """(B, L, width) -> (B, width), the new state of the first token alone.

        With one query, no key or value need be made: the keys' weights apply to the query instead, and the values'
        to the attended mean. The keys' bias shifts all of a head's scores alike, which the softmax ignores.
        """
        key_weight, value_weight = self.key_value.weight.float().unflatten(0, (2, self.heads, -1))
        value_bias = self.key_value.bias.chunk(2)[1]
        normed = self.norm_1(x)
        query = self.query(normed[:, 0]).float().unflatten(1, (self.heads, -1))
        probes = (query.transpose(0, 1) @ key_weight).transpose(0, 1)  # (B, heads, width)
        scores = normed @ probes.mT / math.sqrt(query.shape[-1])  # (B, L, heads)
        means = scores.softmax(dim=1).mT @ normed
        attended = (means.transpose(0, 1) @ value_weight.mT).transpose(0, 1).flatten(1) + value_bias
        return self._after_attention(x[:, 0], attended)

    def _after_attention(self, x: Tensor, attended: Tensor) -> Tensor:
        x = x + self.out(attended)
        return x + self.mlp(self.norm_2(x))


class Patches:
    """A convolution whose stride is its kernel, as one matrix product: (B, 3, S, S) -> (B, patches, width)."""

    def __init__(self, convolution: nn.Conv2d, dtype: torch.dtype) -> None:
        self.height, self.width = convolution.kernel_size
        self.linear = Linear(convolution.weight.flatten(1), convolution.bias, dtype)

    def __call__(self, images: Tensor) -> Tensor:
        patches = images.unfold(2, self.height, self.height).unfold(3, self.width, self.width)
        return self.linear(patches.permute(0, 2, 3, 1, 4, 5).flatten(3).flatten(1, 2)).float()


@torch.no_grad()
def if_faithful(make: Callable[[], T], run: Callable[[T], Tensor], expected: Tensor, dtype: torch.dtype) -> T | None:
    """The shortcut, if it can be made and gives `expected`, the stock code's output in float32."""
    try:
        shortcut = make()
        error = (run(shortcut) - expected).norm() / expected.norm()
    except (TypeError, AttributeError, ValueError, RuntimeError):  # a layer or a shape that it does not know
        return None
    return shortcut if error < _AGREEMENT[dtype] else None
