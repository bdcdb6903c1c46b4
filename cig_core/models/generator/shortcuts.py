"""Faster forms of Stable Diffusion's UNet and decoder that compute the same function, for frozen weights.

What depends only on the timestep is computed once, and what depends only on the prompt once for all steps. On small
pictures, that and diffusers' own bookkeeping are much of the time. The channels lie last, which suits a CPU.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import zip_longest
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

Predictor = Callable[[Tensor, Tensor], Tensor]  # of latents and a timestep


@dataclass(frozen=True)
class _Given:
    """What a layer may read besides its input."""

    timestep: float = 0
    prompt: Tensor | None = None
    read: dict[Any, tuple[Tensor, Tensor]] = field(default_factory=dict)  # the prompt's keys and values, by layer


_Layer = Callable[[Tensor, _Given], Tensor]


class UNetShortcut:
    def __init__(self, unet: Any) -> None:
        self.unet, self.down, self.up = unet, [], []
        self.first, self.last = _convolution(unet.conv_in), _convolution(unet.conv_out)
        for block in unet.down_blocks:
            self.down += self._stages(block)
            self.down += [[_as_layer(_convolution(each.conv))] for each in block.downsamplers or ()]
        self.middle = [layer for stage in self._stages(unet.mid_block) for layer in stage]
        for block in unet.up_blocks:
            self.up += self._stages(block)
            self.up[-1] += map(_Doubling, block.upsamplers or ())

    def prompted(self, prompt: Tensor) -> Predictor:
        read: dict[Any, tuple[Tensor, Tensor]] = {}
        return lambda latents, timestep: self._predict(latents, _Given(timestep.item(), prompt, read))

    def _predict(self, latents: Tensor, given: _Given) -> Tensor:
        skipped = [self.first(latents)]
        for stage in self.down:
            skipped.append(_through(stage, skipped[-1], given))
        x = _through(self.middle, skipped[-1], given)
        for stage in self.up:
            x = _through(stage, torch.cat([x, skipped.pop()], dim=1), given)
        return self.last(_activated(self.unet.conv_norm_out, x))

    def _stages(self, block: Any) -> list[list[_Layer]]:
        """Each residual layer, with the transformer that follows it, if one does."""
        stages: list[list[_Layer]] = []
        for residual, transformer in zip_longest(block.resnets, getattr(block, "attentions", ())):
            stages.append([_Residual(residual, self._embedded)])
            if transformer is not None:
                stages[-1].append(_Transformer(transformer))
        return stages

    def _embedded(self, timestep: float) -> Tensor:
        return self.unet.time_embedding(self.unet.time_proj(torch.tensor([timestep])))[0]


class DecoderShortcut:
    def __init__(self, vae: Any) -> None:
        decoder, middle = vae.decoder, vae.decoder.mid_block
        self.layers = [_as_layer(_convolution(each)) for each in (vae.post_quant_conv, decoder.conv_in)]
        self.layers.append(_Residual(middle.resnets[0]))
        self.layers += [_as_layer(attention) for attention in middle.attentions if attention]
        self.layers.append(_Residual(middle.resnets[1]))
        for block in decoder.up_blocks:
            self.layers += [*map(_Residual, block.resnets), *map(_Doubling, block.upsamplers or ())]
        self.norm, self.last = decoder.conv_norm_out, _convolution(decoder.conv_out)

    def __call__(self, latents: Tensor) -> Tensor:
        return self.last(_activated(self.norm, _through(self.layers, latents, _Given())))


class _Residual:
    """The timestep only shifts each channel, so it goes into the first convolution's bias."""

    def __init__(self, stock: Any, embedded: Callable[[float], Tensor] | None = None) -> None:
        self.norm_1, self.first = stock.norm1, _convolution(stock.conv1)
        self.norm_2, self.second = stock.norm2, _convolution(stock.conv2)
        self.bypass = stock.conv_shortcut and _convolution(stock.conv_shortcut)

        @cache
        def bias_at(timestep: float) -> Tensor:
            return stock.conv1.bias + (stock.time_emb_proj(F.silu(embedded(timestep))) if embedded else 0)

        self.bias_at = bias_at

    def __call__(self, x: Tensor, given: _Given) -> Tensor:
        inner = self.first(_activated(self.norm_1, x), bias=self.bias_at(given.timestep))
        return self.second(_activated(self.norm_2, inner)).add_(self.bypass(x) if self.bypass else x)


class _Transformer:
    """With the channels last, a picture already lies in memory as a row of tokens."""

    def __init__(self, stock: Any) -> None:
        (self.block,), self.norm = stock.transformer_blocks, stock.norm
        self.entry, self.exit = ((each.weight.flatten(1), each.bias) for each in (stock.proj_in, stock.proj_out))
        own, self.heads = self.block.attn1, self.block.attn1.heads
        self.all_three = torch.cat([own.to_q.weight, own.to_k.weight, own.to_v.weight])
        self.own_out, self.cross, self.cross_out = own.to_out[0], self.block.attn2, self.block.attn2.to_out[0]
        gated, _, self.narrowing = self.block.ff.net
        self.value, self.gate = zip(gated.proj.weight.chunk(2), gated.proj.bias.chunk(2), strict=True)

    def __call__(self, picture: Tensor, given: _Given) -> Tensor:
        block = self.block
        x = F.linear(self.norm(picture).flatten(2).mT, *self.entry)
        x = x + self.own_out(_attended(*self._by_head(F.linear(block.norm1(x), self.all_three)).chunk(3, dim=1)))
        x = x + self.cross_out(_attended(self._by_head(self.cross.to_q(block.norm2(x))), *self._read(given)))
        normed = block.norm3(x)
        x = x + self.narrowing(F.linear(normed, *self.value) * F.gelu(F.linear(normed, *self.gate)))
        return picture + F.linear(x, *self.exit).mT.view_as(picture)

    def _read(self, given: _Given) -> tuple[Tensor, Tensor]:
        if self not in given.read:
            keys, values = self.cross.to_k(given.prompt), self.cross.to_v(given.prompt)
            given.read[self] = self._by_head(keys), self._by_head(values)
        return given.read[self]

    def _by_head(self, x: Tensor) -> Tensor:
        return x.view(*x.shape[:2], -1, self.all_three.shape[1] // self.heads).transpose(1, 2)


class _Doubling:
    """Repeating each pixel 2 × 2 times and then convolving 3 × 3 is one transposed convolution, of 4/9 the work."""

    def __init__(self, stock: Any) -> None:
        padded = F.pad(stock.conv.weight, (1, 1, 1, 1))
        rows = padded[:, :, 1:] + padded[:, :, :-1]
        kernel = (rows[..., 1:] + rows[..., :-1]).flip(2, 3).transpose(0, 1)
        self.weight, self.bias = kernel.contiguous(memory_format=torch.channels_last), stock.conv.bias

    def __call__(self, x: Tensor, _: _Given) -> Tensor:
        return F.conv_transpose2d(x, self.weight, self.bias, stride=2, padding=1)


def _convolution(stock: Any) -> Callable[..., Tensor]:
    weight = stock.weight.contiguous(memory_format=torch.channels_last)
    return partial(F.conv2d, weight=weight, bias=stock.bias, stride=stock.stride, padding=stock.padding)


def _as_layer(function: Callable[[Tensor], Tensor]) -> _Layer:
    return lambda x, _: function(x)


def _through(layers: Iterable[_Layer], x: Tensor, given: _Given) -> Tensor:
    for layer in layers:
        x = layer(x, given)
    return x


def _activated(norm: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    return F.silu(norm(x), inplace=not x.requires_grad)


def _attended(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    return F.scaled_dot_product_attention(queries, keys, values).transpose(1, 2).flatten(2)
