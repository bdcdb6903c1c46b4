"""GME-Qwen2-VL: one language model embeds an image and a text together, as its last token's state."""

import torch
import transformers
from torch import Tensor

from cig_core.data.preprocessing import Preprocessing
from cig_core.digests import digest, module_digest
from cig_core.errors import InputError
from cig_core.loading import Parts
from cig_core.models.encoders.transformers_models import load_whole
from cig_core.retriever import BoundQuery, Model, Request, phrasings

GALLERY_INSTRUCTION = "You are a helpful assistant."  # the model was trained with this one on gallery items

_POSITIONS = "one-dimensional"


class Gme(Model):
    may_change = False

    def __init__(self, parts: Parts) -> None:
        spec, name = parts.spec, parts.spec.model
        if spec.pretrained:
            raise InputError(f"{name} carries its own weights; leave out --pretrained")
        self.image_size, self.device, self.instruction = spec.image_size or 224, parts.device, spec.instruction
        self.network = load_whole(transformers.Qwen2VLForConditionalGeneration, name, parts.dtype).model.to(self.device)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        self.processor = transformers.Qwen2VLImageProcessor.from_pretrained(name)
        self.preprocessing: Preprocessing = Preprocessing(self.image_size)
        if self.image_size % (cell := self.processor.patch_size * self.processor.merge_size):
            raise InputError(f"{name} needs an --image-size that is a multiple of {cell}")

    def weights_digest(self) -> str:
        return digest(module_digest(self.network), self.processor.image_mean, self.processor.image_std, _POSITIONS)

    def details(self) -> dict[str, str]:
        own_way = {"preprocessing from": "cig-audit: GME's own code keeps each picture's shape, at a larger size"}
        return {"library": "transformers", "positions": _POSITIONS} | self.preprocessing.details() | own_way

    def embed_gallery(self, images: Tensor) -> Tensor:
        return self._embed(images, GALLERY_INSTRUCTION, "")

    def bind(self, request: Request) -> BoundQuery:
        text = phrasings(request.texts)[0]
        guide = self._embed(None, self.instruction, text)[0]
        return BoundQuery(lambda images, _: self._embed(images, self.instruction, text), guide=guide)

    def patches(self, images: Tensor) -> Tensor:
        """What transformers' processor makes of an image that needs no resize, but differentiable."""
        processor = self.processor
        mean, std = (images.new_tensor(each).view(3, 1, 1) for each in (processor.image_mean, processor.image_std))
        sizes = (processor.patch_size, processor.merge_size, processor.temporal_patch_size)
        return processor.patchify((images - mean) / std, *sizes)[0].flatten(0, 1)

    def _embed(self, images: Tensor | None, instruction: str, text: str) -> Tensor:
        side, count = self.image_size // self.processor.patch_size, 1 if images is None else len(images)
        slots = "<|image_pad|>" * (side // self.processor.merge_size) ** 2
        pieces = (
            f"<|im_start|>system\n{instruction}<|im_end|>\n<|im_start|>user\n",
            "" if images is None else f"<|vision_start|>{slots}<|vision_end|>",
            text,
            "<|im_end|>\n<|im_start|>assistant\n<|endoftext|>",
        )
        # The user's text stays text, even where it spells a special token.
        encoded = (
            self.tokenizer.encode(piece, add_special_tokens=False, split_special_tokens=i == 2)
            for i, piece in enumerate(pieces)
        )
        tokens = torch.tensor([token for piece in encoded for token in piece], device=self.device).repeat(count, 1)
        # GME's own code hands embeddings to the language model, which then numbers them in one dimension. So it never
        # sees the three-dimensional positions that Qwen2-VL gives a picture's tokens.
        positions = torch.arange(tokens.shape[1], device=self.device).expand(3, count, -1)
        pictures = {}
        if images is not None:
            pictures = {
                "pixel_values": self.patches(images),
                "image_grid_thw": tokens.new_tensor([[1, side, side]] * count),
            }
        output = self.network(input_ids=tokens, position_ids=positions, use_cache=False, **pictures)
        return output.last_hidden_state[:, -1].float()
