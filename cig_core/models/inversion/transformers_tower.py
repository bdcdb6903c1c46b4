"""Runs the text tower of transformers' CLIP or SigLIP on prompts in which one word is a vector."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from cig_core.errors import InputError
from cig_core.models.inversion import PREFIX, Prompts
from cig_core.retriever import unit

if TYPE_CHECKING:
    from cig_core.models.encoders.transformers_models import TwoTowerEncoder

_PLACEHOLDER, _OTHER_WORD = "red", "blue"  # each is one token in every published vocabulary
_DIRECTION_TOLERANCE = 1e-3


class TransformersTower:
    def __init__(self, encoder: "TwoTowerEncoder") -> None:
        kind = encoder.module.config.model_type
        if kind not in ("clip", "siglip"):
            raise InputError(f"textual inversion needs a CLIP or SigLIP text tower, and this model is {kind}")
        self.encoder, self.tower, self.is_causal = encoder, encoder.module.text_model, kind == "clip"
        self.projection = encoder.module.text_projection if kind == "clip" else self.tower.head
        self.width: int = self.tower.embeddings.token_embedding.embedding_dim
        first, second = encoder.tokenizer([f"{PREFIX} {_PLACEHOLDER}", f"{PREFIX} {_OTHER_WORD}"]).input_ids
        self.slot = int((first != second).int().argmax())
        self._require_faithful(second[self.slot])

    def prompts(self, captions: Sequence[str], joint: str = "that") -> Prompts:
        texts = [f"{PREFIX} {_PLACEHOLDER}" + (f" {joint} {text}" if text.strip() else "") for text in captions]
        tokens = self.encoder.tokenizer(texts).input_ids.to(self.encoder.device)
        if self.is_causal:
            ends = (tokens == self.encoder.tokenizer.own.eos_token_id).int().argmax(dim=1)
        else:  # SigLIP reads the last position, which is mostly padding
            ends = tokens.new_full([len(tokens)], tokens.shape[1] - 1)
        return Prompts(tokens, self.slot, ends, any(map(self.encoder.truncates, texts)))

    def pooled(self, prompts: Prompts, words: Tensor) -> Tensor:
        x = self.tower.embeddings.token_embedding(prompts.tokens).expand(len(words), -1, -1)
        x = torch.cat([x[:, : prompts.slot], words[:, None].to(x.dtype), x[:, prompts.slot + 1 :]], dim=1)
        length = x.shape[1]
        mask = x.new_full((1, 1, length, length), -torch.inf).triu(1) if self.is_causal else None
        with self.encoder.autocast():
            states = self.tower.encoder(inputs_embeds=self.tower.embeddings(inputs_embeds=x), attention_mask=mask)
            last = self.tower.final_layer_norm(states.last_hidden_state[torch.arange(len(x)), prompts.ends])
            return self.projection(last).float()

    def embed(self, texts: Sequence[str]) -> Tensor:
        return self.encoder.encode_text(texts)

    @torch.no_grad()
    def _require_faithful(self, token: Tensor) -> None:
        """With a real word's vector in the slot, the embedding must be the library's own of that sentence."""
        word = self.tower.embeddings.token_embedding(token[None].to(self.encoder.device))
        ours = self.pooled(self.prompts(["is on a sofa"]), word)
        theirs = self.encoder.encode_text([f"{PREFIX} {_OTHER_WORD} that is on a sofa"])
        tolerance = _DIRECTION_TOLERANCE if self.encoder.dtype == torch.float32 else 0.1
        if not (unit(ours) - unit(theirs)).norm() <= tolerance:
            raise InputError("textual inversion cannot follow this text tower: its embeddings differ from ours")
