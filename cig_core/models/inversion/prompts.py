"""Runs open_clip's text tower on prompts in which one word is a vector.

Every audit imports this file, and importing open_clip takes seconds, so that waits until a tower is made."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from cig_core.errors import InputError
from cig_core.models.encoders.base import Encoder
from cig_core.models.encoders.blocks import KeysAndValues, if_faithful

if TYPE_CHECKING:
    from cig_core.models.encoders.shortcuts import TextShortcut

PREFIX = "a photo of"


@dataclass(frozen=True)
class Prompts:
    """One row for all images, or one for each."""

    tokens: Tensor  # (1 or B, context length)
    slot: int  # where the pseudo-word goes. It is found by position, so a "$" or "*" in a caption stays text
    ends: Tensor  # (1 or B,), the position of each end token
    truncated: bool


@dataclass(frozen=True)
class TextStates:
    penultimate: Tensor  # (B, L, width), with no final LayerNorm: SDXL's condition
    last: Tensor  # (B, L, width), normalised: SD 1.5's condition
    pooled: Tensor  # (B, d), the projected end token


class TextTower:
    def __init__(self, encoder: Encoder) -> None:
        from open_clip import SimpleTokenizer

        from cig_core.models.encoders.clip import ClipEncoder

        if not isinstance(encoder, ClipEncoder):
            raise InputError("textual inversion needs an open_clip model")
        self.encoder, self.tokenizer = encoder, encoder.tokenizer
        self.tower = getattr(encoder.model, "text", encoder.model)
        pooling = getattr(self.tower, "text_pool_type", None) or getattr(self.tower, "pool_type", None)
        causal = getattr(self.tower, "attn_mask", None) is not None and getattr(self.tower, "cls_emb", None) is None
        if pooling != "argmax" or not causal or not isinstance(self.tokenizer, SimpleTokenizer):
            raise InputError("textual inversion needs a CLIP text tower: causal, and pooled at the end token")
        self.width: int = self.tower.token_embedding.embedding_dim
        self._prefix: list[KeysAndValues] = []

    def prompts(self, captions: Sequence[str], joint: str = "that", pad: int = 0) -> Prompts:
        """Each is "a photo of <word> <joint> <caption>", cut to fit, or "a photo of <word>" for a blank caption."""
        head = [self.tokenizer.sot_token_id, *self.tokenizer.encode(PREFIX), *self.tokenizer.encode("$")]
        rows = [head + (self.tokenizer.encode(f"{joint} {text}") if text.strip() else []) for text in captions]
        return self._finished(rows, len(head) - 1, pad)

    def empty(self, pad: int) -> TextStates:
        """The states of the empty prompt."""
        prompts = self._finished([[self.tokenizer.sot_token_id]], 0, pad)
        return self.states(prompts, self.tower.token_embedding(prompts.tokens[:, 0]))

    def _finished(self, rows: list[list[int]], slot: int, pad: int) -> Prompts:
        end, length = self.tokenizer.eot_token_id, self.tokenizer.context_length
        tokens = torch.tensor([(row[: length - 1] + [end] + [pad] * length)[:length] for row in rows])
        tokens = tokens.to(self.encoder.device)
        return Prompts(tokens, slot, tokens.argmax(dim=1), any(len(row) >= length for row in rows))

    def pooled(self, prompts: Prompts, words: Tensor) -> Tensor:
        """(B, width) -> (B, d). The mask is causal, so what follows the last end token need not be computed."""
        length = int(prompts.ends.max()) + 1
        if len(prompts.tokens) > 1 or self.shortcut is None:
            return self.states(prompts, words, length).pooled
        return self._by_shortcut(self.shortcut, prompts, words)

    @cached_property
    def shortcut(self) -> "TextShortcut | None":
        from cig_core.models.encoders.shortcuts import TextShortcut

        prompts, dtype = self.prompts(["is red"]), self.encoder.dtype
        word = self.tower.token_embedding(prompts.tokens[:, prompts.slot])
        expected = self.encoder.model.encode_text(prompts.tokens)
        make = partial(TextShortcut, self.tower.transformer, dtype)
        return if_faithful(make, lambda shortcut: self._by_shortcut(shortcut, prompts, word), expected, dtype)

    def _by_shortcut(self, shortcut: "TextShortcut", prompts: Prompts, words: Tensor) -> Tensor:
        x = self._embedded(prompts, words, int(prompts.ends[0]) + 1)
        self._prefix = self._prefix or shortcut.prefix(x[:1, : prompts.slot].detach())  # every prompt begins alike
        return self._project(self.tower.ln_final(shortcut.last(x[:, prompts.slot :], self._prefix)))

    def _embedded(self, prompts: Prompts, words: Tensor, length: int | None) -> Tensor:
        x = self.tower.token_embedding(prompts.tokens[:, :length]).expand(len(words), -1, -1)
        x = torch.cat([x[:, : prompts.slot], words[:, None].to(x.dtype), x[:, prompts.slot + 1 :]], dim=1)
        return x + self.tower.positional_embedding[:length]

    def states(self, prompts: Prompts, words: Tensor, length: int | None = None) -> TextStates:
        tower = self.tower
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
