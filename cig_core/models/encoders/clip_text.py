"""Runs open_clip's text tower on prompts in which one word is a vector."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from open_clip import SimpleTokenizer
from torch import Tensor, nn

from cig_core.errors import InputError
from cig_core.models.encoders import PREFIX, Encoder, Prompts, agree

_ROUNDING = {"float32": 1e-4, "bf16": 1e-1}


@dataclass(frozen=True)
class TextStates:
    penultimate: Tensor  # (B, L, width), with no final LayerNorm: SDXL's condition
    last: Tensor  # (B, L, width), normalised: SD 1.5's condition
    pooled: Tensor  # (B, d), the projected end token


class OpenClipTower:
    def __init__(self, encoder: Encoder, model: Any, tokenizer: Any) -> None:
        self.encoder, self.model, self.tokenizer = encoder, model, tokenizer
        self.tower = getattr(model, "text", model)
        pooling = getattr(self.tower, "text_pool_type", None) or getattr(self.tower, "pool_type", None)
        causal = getattr(self.tower, "attn_mask", None) is not None and getattr(self.tower, "cls_emb", None) is None
        if pooling != "argmax" or not causal or not isinstance(self.tokenizer, SimpleTokenizer):
            raise InputError("inversion needs CLIP's text tower in open_clip; load SigLIP through transformers")
        self.width: int = self.tower.token_embedding.embedding_dim

    def prompts(self, captions: Sequence[str], joint: str = "that", pad: int = 0, length: int = 0) -> Prompts:
        """`length` is the tokens to cut or pad to, if not the tower's own number."""
        head = [self.tokenizer.sot_token_id, *self.tokenizer.encode(PREFIX), *self.tokenizer.encode("$")]
        rows = [head + (self.tokenizer.encode(f"{joint} {text}") if text.strip() else []) for text in captions]
        return self._finished(rows, len(head) - 1, pad, length)

    def embed(self, texts: Sequence[str]) -> Tensor:
        prompts = self._finished([[self.tokenizer.sot_token_id, *self.tokenizer.encode(text)] for text in texts])
        return self._without_word(prompts, int(prompts.ends.max()) + 1).pooled

    def empty(self, pad: int, length: int) -> TextStates:
        """The states of the empty prompt."""
        return self._without_word(self._finished([[self.tokenizer.sot_token_id]], 0, pad, length))

    def _without_word(self, prompts: Prompts, length: int | None = None) -> TextStates:
        return self.states(prompts, self.tower.token_embedding(prompts.tokens[:, prompts.slot]), length)

    def _finished(self, rows: list[list[int]], slot: int = 0, pad: int = 0, length: int = 0) -> Prompts:
        end, most = self.tokenizer.eot_token_id, self.tokenizer.context_length
        length = min(length or most, most)
        tokens = torch.tensor([(row[: length - 1] + [end] + [pad] * length)[:length] for row in rows])
        tokens = tokens.to(self.encoder.device)
        return Prompts(tokens, slot, tokens.argmax(dim=1), any(len(row) >= length for row in rows))

    def pooled(self, prompts: Prompts, words: Tensor) -> Tensor:
        """The mask is causal, so what follows the last end token need not be computed."""
        if len(prompts.tokens) == 1 and self.has_shortcut:
            return self._by_shortcut(prompts, words)
        return self.states(prompts, words, int(prompts.ends.max()) + 1).pooled

    @cached_property
    def has_shortcut(self) -> bool:
        """Whether the tower is made of the blocks that the shortcut knows, which only a comparison can show."""
        prompts = self.prompts(["is red"])
        word = self.tower.token_embedding(prompts.tokens[:, prompts.slot])
        expected = self.model.encode_text(prompts.tokens)
        try:
            return agree(self._by_shortcut(prompts, word), expected, _ROUNDING[self.encoder.precision])
        except (TypeError, AttributeError, RuntimeError):
            return False

    def _by_shortcut(self, prompts: Prompts, words: Tensor) -> Tensor:
        """The tokens before the word are the same for the whole batch, so their keys and values are computed once.
        Of the last block, only the end token's state is read."""
        x = self._embedded(prompts, words, int(prompts.ends[0]) + 1)
        mask = self.tower.attn_mask[prompts.slot : x.shape[1], : x.shape[1]]
        x, blocks = x[:, prompts.slot :], self.tower.transformer.resblocks
        with self.encoder.autocast(), self.encoder.tuned():
            for block, of_prefix in zip(blocks, self._prefix, strict=True):
                own = _queries_keys_and_values(block, x)
                keys, values = torch.cat([of_prefix.expand(-1, len(x), -1, -1, -1).to(own.dtype), own[1:]], dim=3)
                wanted = slice(-1, None) if block is blocks[-1] else slice(None)
                attended = F.scaled_dot_product_attention(own[0, :, :, wanted], keys, values, mask[wanted])
                x = x[:, wanted] + block.attn.out_proj(attended.transpose(1, 2).flatten(2))
                x = x + block.mlp(block.ln_2(x))
        return self._project(self.tower.ln_final(x[:, 0]))

    @cached_property
    def _prefix(self) -> list[Tensor]:
        """For each block, the keys and values of the tokens with which every prompt begins."""
        prompts = self.prompts([""])
        length = prompts.slot
        x = self.tower.token_embedding(prompts.tokens[:, :length]) + self.tower.positional_embedding[:length]
        found = []
        for block in self.tower.transformer.resblocks:
            found.append(_queries_keys_and_values(block, x)[1:])
            x = block(x, attn_mask=self.tower.attn_mask[:length, :length])
        return found

    def _embedded(self, prompts: Prompts, words: Tensor, length: int) -> Tensor:
        x = self.tower.token_embedding(prompts.tokens[:, :length]).expand(len(words), -1, -1)
        x = torch.cat([x[:, : prompts.slot], words[:, None].to(x.dtype), x[:, prompts.slot + 1 :]], dim=1)
        return x + self.tower.positional_embedding[:length]

    def states(self, prompts: Prompts, words: Tensor, length: int | None = None) -> TextStates:
        tower, length = self.tower, length or prompts.tokens.shape[1]
        penultimate = x = self._embedded(prompts, words, length)
        with self.encoder.autocast(), self.encoder.tuned():
            for block in tower.transformer.resblocks:
                penultimate, x = x, block(x, attn_mask=tower.attn_mask[:length, :length])
            last = tower.ln_final(x)
            pooled = self._project(last[torch.arange(len(last)), prompts.ends])
        return TextStates(penultimate.float(), last.float(), pooled.float())

    def _project(self, x: Tensor) -> Tensor:
        projection = self.tower.text_projection
        return projection(x) if isinstance(projection, nn.Module) else x if projection is None else x @ projection


def _queries_keys_and_values(block: Any, x: Tensor) -> Tensor:
    """(B, L, width) -> (3, B, heads, L, width / heads)."""
    attention = block.attn
    projected = F.linear(block.ln_1(x), attention.in_proj_weight, attention.in_proj_bias)
    return projected.unflatten(2, (3, attention.num_heads, -1)).permute(2, 0, 3, 1, 4)
