"""Faster forms of open_clip's transformer towers that compute the same function.

They skip what the output cannot depend on: in the last block, every token but the pooled one; in a prompt, the words
after its end, and for all but one image, the words before the pseudo-word. A tower that they do not recognise, or
on which they fail to match the stock code, keeps the stock code.
"""

from typing import Any

import torch
from open_clip import transformer as stock
from torch import Tensor, nn

from cig_core.models.encoders.blocks import ALL, LAST, Block, KeysAndValues, Patches, mlp, quick_gelu_mlp
from cig_core.models.kernels import Linear


def _block(block: Any, dtype: torch.dtype) -> Block:
    attention, up, activation, down = block.attn, block.mlp.c_fc, block.mlp.gelu, block.mlp.c_proj
    plain = (block.ls_1, block.ls_2, attention.ln_q, attention.ln_k, attention.ln_inner)
    if type(block) is not stock.ResidualAttentionBlock or not all(type(layer) is nn.Identity for layer in plain):
        raise TypeError("not a plain residual block")
    weight, bias, width = attention.in_proj_weight, attention.in_proj_bias, attention.out_proj.in_features
    quick = type(activation) is stock.QuickGELU
    return Block(
        heads=attention.num_heads,
        norm_1=block.ln_1,
        query=Linear(weight[:width], bias[:width], dtype),
        key_value=Linear(weight[width:], bias[width:], dtype),
        out=Linear(attention.out_proj.weight, attention.out_proj.bias, dtype),
        norm_2=block.ln_2,
        mlp=quick_gelu_mlp(up, down, dtype) if quick else mlp(up, activation, down, dtype),
    )


class VisionShortcut:
    def __init__(self, visual: Any, dtype: torch.dtype) -> None:
        if type(visual) is not stock.VisionTransformer or visual.pool_type != "tok" or visual.attn_pool is not None:
            raise TypeError("not a ViT that pools its class token")
        self.visual, self.blocks = visual, [_block(block, dtype) for block in visual.transformer.resblocks]
        self.patches = Patches(visual.conv1, dtype)

    def __call__(self, images: Tensor) -> Tensor:
        visual, x = self.visual, self.patches(images)
        x = torch.cat([visual.class_embedding.expand(len(x), 1, -1), x], dim=1)
        x = visual.ln_pre(x + visual.positional_embedding)
        for block in self.blocks[:-1]:
            x, _ = block(x)
        return visual.ln_post(self.blocks[-1].first_token(x)) @ visual.proj


class TextShortcut:
    def __init__(self, transformer: Any, dtype: torch.dtype) -> None:
        self.blocks = [_block(block, dtype) for block in transformer.resblocks]

    def prefix(self, x: Tensor) -> list[KeysAndValues]:
        """What each block needs to know of the first tokens, (1, L, width)."""
        past = []
        for block in self.blocks:
            x, offered = block(x, ALL, causal=True)
            past.append(offered)
        return past

    def last(self, x: Tensor, past: list[KeysAndValues]) -> Tensor:
        """(B, L, width), the tokens after the prefix -> (B, width), the last one's final state."""
        for block, offered in zip(self.blocks, past, strict=True):
            x, _ = block(x, LAST if block is self.blocks[-1] else ALL, causal=True, past=offered)
        return x[:, 0]
