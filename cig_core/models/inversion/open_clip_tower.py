"""Runs open_clip's text tower on prompts in which one word is a vector."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from open_clip import SimpleTokenizer
from torch import Tensor, nn

from cig_core.errors import InputError
from cig_core.models.encoders import Encoder
from cig_core.models.encoders.blocks import KeysAndValues, if_faithful
from cig_core.models.encoders.shortcuts import TextShortcut
from cig_core.models.inversion import PREFIX, Prompts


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
        self._prefix: list[KeysAndValues] = []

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
        length = int(prompts.ends.max()) + 1
        if len(prompts.tokens) > 1 or self.shortcut is None:
            return self.states(prompts, words, length).pooled
        return self._by_shortcut(self.shortcut, prompts, words)

    @cached_property
    def shortcut(self) -> TextShortcut | None:
        prompts, dtype = self.prompts(["is red"]), self.encoder.dtype
        word = self.tower.token_embedding(prompts.tokens[:, prompts.slot])
        expected = self.model.encode_text(prompts.tokens)
        make = partial(TextShortcut, self.tower.transformer, dtype)
        return if_faithful(make, lambda shortcut: self._by_shortcut(shortcut, prompts, word), expected, dtype)

    def _by_shortcut(self, shortcut: TextShortcut, prompts: Prompts, words: Tensor) -> Tensor:
        x = self._embedded(prompts, words, int(prompts.ends[0]) + 1)
        self._prefix = self._prefix or shortcut.prefix(x[:1, : prompts.slot].detach())  # every prompt begins alike
        return self._project(self.tower.ln_final(shortcut.last(x[:, prompts.slot :], self._prefix)))

    def _embedded(self, prompts: Prompts, words: Tensor, length: int) -> Tensor:
        x = self.tower.token_embedding(prompts.tokens[:, :length]).expand(len(words), -1, -1)
        x = torch.cat([x[:, : prompts.slot], words[:, None].to(x.dtype), x[:, prompts.slot + 1 :]], dim=1)
        return x + self.tower.positional_embedding[:length]

    def states(self, prompts: Prompts, words: Tensor, length: int | None = None) -> TextStates:
        tower, length = self.tower, length or prompts.tokens.shape[1]
        penultimate = x = self._embedded(prompts, words, length)
        with self.encoder.autocast():
            for block in tower.transformer.resblocks:
                penultimate, x = x, block(x, attn_mask=tower.attn_mask[:length, :length])
            last = tower.ln_final(x)
            pooled = self._project(last[torch.arange(len(last)), prompts.ends])
        return TextStates(penultimate.float(), last.float(), pooled.float())

    def _project(self, x: Tensor) -> Tensor:
        projection = self.tower.text_projection
        return projection(x) if isinstance(projection, nn.Module) else x if projection is None else x @ projection
