"""CIReVL (Karthik et al., 2024): caption the image, have a language model apply the change, and search by that text.

Decoding is greedy, so h is a fixed function. It has no gradients. The prompts are ours, not the paper's.
"""

import re
from dataclasses import replace
from functools import lru_cache

import torch
import transformers
from torch import Tensor

from cig_core.data.preprocessing import to_image
from cig_core.digests import digest, module_digest
from cig_core.errors import InputError
from cig_core.models.composers.base import EncoderModel, phrasings, text_direction
from cig_core.models.encoders.base import Encoder
from cig_core.models.encoders.transformers_models import load_whole
from cig_core.retriever import BoundQuery, Request

_GREEDY = {"do_sample": False, "num_beams": 1, "max_new_tokens": 60}
_ASK_CAPTION = "Describe this picture in one sentence, naming everything in it."
_ASK_REWRITE = """Rewrite the description of a picture so that it follows the instruction. Answer in one line.

Image Content: a brown horse standing in a field
Instruction: is running on a beach
Edited Description: a brown horse running on a beach

Image Content: {caption}
Instruction: {change}
Edited Description:"""


class Captioner:
    def __init__(self, name: str, device: torch.device, dtype: torch.dtype) -> None:
        self.network = load_whole(transformers.AutoModelForImageTextToText, name, dtype).to(device)
        self.processor = transformers.AutoProcessor.from_pretrained(name)

    def __call__(self, images: Tensor) -> list[str]:
        pictures, prompted = [to_image(image) for image in images], bool(getattr(self.processor, "chat_template", None))
        if prompted:
            message = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": _ASK_CAPTION}]}]
            prompt = self.processor.apply_chat_template(message, add_generation_prompt=True, tokenize=False)
            inputs = self.processor(
                images=[[each] for each in pictures], text=[prompt] * len(pictures), return_tensors="pt"
            )
        else:
            inputs = self.processor(images=pictures, return_tensors="pt")
        tokens = self.network.generate(**inputs.to(self.network.device, self.network.dtype), **_GREEDY)
        tokens = tokens[:, inputs["input_ids"].shape[1] :] if prompted else tokens
        return [" ".join(text.split()) for text in self.processor.batch_decode(tokens, skip_special_tokens=True)]


class Rewriter:
    def __init__(self, name: str, device: torch.device, dtype: torch.dtype) -> None:
        try:
            self.continues = not transformers.AutoConfig.from_pretrained(name).is_encoder_decoder
        except (OSError, ValueError) as error:
            raise InputError(f"could not load the transformers model {name}: {error}") from error
        kind = transformers.AutoModelForCausalLM if self.continues else transformers.AutoModelForSeq2SeqLM
        self.network = load_whole(kind, name, dtype).to(device)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name)

    def __call__(self, caption: str, change: str) -> str:
        """One at a time, since padding in a batch could tip a greedy choice."""
        prompt, chat = (
            _ASK_REWRITE.format(caption=caption, change=" ".join(change.split())),
            self.tokenizer.chat_template,
        )
        if chat:
            prompt = self.tokenizer.apply_chat_template(
                [{"role": "user", "content": prompt}], add_generation_prompt=True, tokenize=False
            )
        inputs = self.tokenizer(prompt, return_tensors="pt", add_special_tokens=not chat).to(self.network.device)
        tokens = self.network.generate(**inputs, **_GREEDY)[0, inputs["input_ids"].shape[1] * self.continues :]
        return edited_description(self.tokenizer.decode(tokens, skip_special_tokens=True)) or change


def edited_description(reply: str) -> str:
    """The labelled line, or else the first, since the prompt ends in that label."""
    labelled = re.search(r"Edited Description:([^:\n]*)", reply)
    return (labelled[1] if labelled else reply.strip().partition("\n")[0]).strip()


class Cirevl(EncoderModel):
    thread_safe = False  # tokenizers are not
    pixels = "8bit"  # captioners take image files

    def __init__(self, encoder: Encoder, captioner: str, rewriter: str) -> None:
        if not encoder.reads_text:
            raise InputError("CIReVL searches by text, and this model has no text tower")
        super().__init__(encoder)
        self.preprocessing = replace(self.preprocessing, pad_ratio=1.25)
        self.captioner = Captioner(captioner, self.device, encoder.dtype)
        self.rewriter = Rewriter(rewriter, self.device, encoder.dtype)

    def weights_digest(self) -> str:
        return digest(self.encoder.digest(), module_digest(self.captioner.network, self.rewriter.network))

    def bind(self, request: Request) -> BoundQuery:
        change = phrasings(request.texts)[0]

        @lru_cache(maxsize=4096)  # noisy copies of one image get few distinct captions
        def embedded(caption: str) -> Tensor:
            return self.encoder.encode_text([self.rewriter(caption, change)])[0]

        return BoundQuery(
            lambda images, _: torch.stack([embedded(caption) for caption in self.captioner(images)]),
            guide=text_direction(self.encoder, request.texts),
        )
