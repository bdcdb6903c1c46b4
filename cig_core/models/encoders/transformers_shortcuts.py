"""Faster forms of transformers' SigLIP and CLIP vision towers that compute the same function."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cig_core.models.encoders import blocks
from cig_core.models.encoders.blocks import Block, Layer, Patches
from cig_core.models.kernels import Linear

_GELU_APPROXIMATIONS = {"gelu": "none", "gelu_pytorch_tanh": "tanh"}
_TOKENS_AT_ONCE = 800  # on a CPU. More would push the activations out of the cache, and gain nothing in the products


def vision_shortcut(model: Any, size: int, dtype: torch.dtype) -> Layer:
    """Raises TypeError for an architecture that has none."""
    tower = getattr(model, "vision_model", model)
    tower_shortcut: Callable[[Tensor], Tensor]
    if tower.config.model_type == "siglip_vision_model":
        tower_shortcut = _Siglip(tower, size, dtype)
    elif tower.config.model_type == "clip_vision_model":
        tower_shortcut = _Clip(tower, getattr(model, "visual_projection", nn.Identity()), size, dtype)
    else:
        raise TypeError("neither SigLIP nor CLIP")
    if not next(tower.parameters()).is_cpu:
        return tower_shortcut
    at_once = max(1, _TOKENS_AT_ONCE // (size // tower.config.patch_size) ** 2)
    return lambda images: torch.cat([tower_shortcut(part) for part in images.split(at_once)])


class _Siglip:
    """Its head attends from one learned query. So the query folds into the keys' weights, and the values' weights
    apply once, to the attended mean, instead of to every patch."""

    def __init__(self, tower: Any, size: int, dtype: torch.dtype) -> None:
        self.patches, self.positions = Patches(tower.embeddings.patch_embedding, dtype), _positions(tower, size)
        self.blocks = [_block(layer, tower.config, dtype) for layer in tower.encoder.layers]
        self.norm, self.head = tower.post_layernorm, tower.head
        self.head_mlp = _mlp(self.head.mlp, tower.config, dtype)
        attention = self.head.attention
        query_weight, key_weight, value_weight = attention.in_proj_weight.unflatten(0, (3, attention.num_heads, -1))
        query_bias, _, self.value_bias = attention.in_proj_bias.unflatten(0, (3, attention.num_heads, -1))
        query = (query_weight @ self.head.probe.flatten() + query_bias) / math.sqrt(attention.head_dim)
        # The keys' bias shifts all of a head's scores alike, which the softmax ignores.
        self.score_weight = torch.einsum("hd,hdw->hw", query, key_weight)
        self.value_weight = value_weight

    def __call__(self, images: Tensor) -> Tensor:
        x = self.patches(images) + self.positions
        for block in self.blocks:
            x, _ = block(x)
        x = self.norm(x)
        attended = F.linear(x, self.score_weight).transpose(1, 2).softmax(dim=-1) @ x  # (B, heads, width)
        values = torch.einsum("bhw,hdw->bhd", attended, self.value_weight) + self.value_bias
        pooled = self.head.attention.out_proj(values.flatten(1))
        return pooled + self.head_mlp(self.head.layernorm(pooled))


class _Clip:
    """Its last block computes the class token alone."""

    def __init__(self, tower: Any, projection: Layer, size: int, dtype: torch.dtype) -> None:
        self.patches, self.positions = Patches(tower.embeddings.patch_embedding, dtype), _positions(tower, size)
        self.blocks = [_block(layer, tower.config, dtype) for layer in tower.encoder.layers]
        self.tower, self.projection = tower, projection

    def __call__(self, images: Tensor) -> Tensor:
        x = F.pad(self.patches(images), (0, 0, 1, 0)) + self.positions
        x = self.tower.pre_layrnorm(x)  # transformers' spelling
        for block in self.blocks[:-1]:
            x, _ = block(x)
        return self.projection(self.tower.post_layernorm(self.blocks[-1].first_token(x)))


def _positions(tower: Any, size: int) -> Tensor:
    """What is added to the patches, (1, tokens, width): the positions at this size, and any class token."""
    convolution = tower.embeddings.patch_embedding
    tokens = tower.embeddings(convolution.weight.new_zeros(1, 3, size, size), interpolate_pos_encoding=True)
    return tokens if convolution.bias is None else tokens - convolution.bias


def _block(layer: Any, config: Any, dtype: torch.dtype) -> Block:
    attention = layer.self_attn
    key, value = attention.k_proj, attention.v_proj
    by_products = dtype == torch.bfloat16 and key.weight.is_cpu
    return Block(
        heads=config.num_attention_heads,
        norm_1=layer.layer_norm1,
        query=Linear(attention.q_proj.weight, attention.q_proj.bias, dtype),
        key_value=Linear(torch.cat([key.weight, value.weight]), torch.cat([key.bias, value.bias]), dtype),
        out=Linear(attention.out_proj.weight, attention.out_proj.bias, dtype),
        norm_2=layer.layer_norm2,
        mlp=_mlp(layer.mlp, config, dtype),
        attention=blocks.attention_by_products if by_products else F.scaled_dot_product_attention,
    )


def _mlp(stock: Any, config: Any, dtype: torch.dtype) -> Layer:
    if config.hidden_act == "quick_gelu":
        return blocks.quick_gelu_mlp(stock.fc1, stock.fc2, dtype)
    if config.hidden_act in _GELU_APPROXIMATIONS:
        return blocks.gelu_mlp(stock.fc1, _GELU_APPROXIMATIONS[config.hidden_act], stock.fc2, dtype)
    return blocks.mlp(stock.fc1, stock.activation_fn, stock.fc2, dtype)
