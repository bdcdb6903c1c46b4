"""CIReVL (Karthik et al., 2024): caption the image, have a language model apply the change, and search by that text.

Decoding is greedy, so h is a fixed function. It has no gradients. The prompts are ours, not the paper's.
"""

import re
from dataclasses import replace
from functools import lru_cache
from itertools import cycle

import torch
import transformers
from torch import Tensor

from cig_core.data.preprocessing import to_image
from cig_core.digests import digest, module_digest
from cig_core.errors import InputError, QueryError, refusing
from cig_core.loading import Parts
from cig_core.models.composers import EncoderModel
from cig_core.models.encoders.transformers_models import load_whole
from cig_core.retriever import BoundQuery, Generators, Request, phrasings

_GREEDY = {"do_sample": False, "num_beams": 1, "max_new_tokens": 60}
_ASK_CAPTION = "Describe the main object, with its color, in one short sentence."
_ASK_REWRITE = "Rewrite each description so that it follows the instruction. Answer in one line."
_EXAMPLES = (  # a caption, a change and its rewrite
    ("A brown horse standing in a field.", "is running on a beach", "a brown horse running on a beach"),
    ("The bag is green.", "has a zip", "a green bag with a zip"),
    ("A blue wooden chair.", "are dark red", "a dark red wooden chair"),
)
_LABEL = re.compile(r"edited description\W*?:[\s*]*([^:\n]*)", re.IGNORECASE)
_ABOUT_THE_TASK = re.compile(
    r"^(sure|certainly|okay|ok|alright|absolutely|of course|sorry|here|i|let me|let's|as an ai)\b"
    r"|\b(description|instruction|image content)\b|:$|[a-z][!?]$",
    re.IGNORECASE,
)


class Captioner:
    def __init__(self, name: str, device: torch.device, dtype: torch.dtype) -> None:
        self.network = load_whole(transformers.AutoModelForImageTextToText, name, dtype).to(device)
        self.processor = transformers.AutoProcessor.from_pretrained(name)
        # SmolVLM and its kin would enlarge our small picture and cut it into 17 tiles, which show nothing more.
        if getattr(self.processor.image_processor, "do_image_splitting", False):
            self.processor.image_processor.do_image_splitting = False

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
        with refusing(f"could not load the transformers model {name}"):
            self.continues = not transformers.AutoConfig.from_pretrained(name).is_encoder_decoder
        kind = transformers.AutoModelForCausalLM if self.continues else transformers.AutoModelForSeq2SeqLM
        self.network = load_whole(kind, name, dtype).to(device)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name)

    def __call__(self, caption: str, change: str) -> str:
        """One at a time, since padding in a batch could tip a greedy choice."""
        reply = self.reply(self.prompt(caption, change))
        if description := edited_description(reply):
            return description
        # Searching by the change alone would ignore the picture, and so look perfectly robust.
        raise QueryError(f"the rewriter gave no description, but {reply[:80]!r}; choose another --rewriter")

    def prompt(self, caption: str, change: str) -> str:
        """A chat model gets the examples as earlier turns. In one message, a small model ignores them."""
        turns = [turn for before, asked, after in _EXAMPLES for turn in (_question(before, asked), after)]
        turns.append(_question(caption, change))
        turns[0] = f"{_ASK_REWRITE}\n\n{turns[0]}"
        if not self.tokenizer.chat_template:
            return "".join(turn + ending for turn, ending in zip(turns, cycle([" ", "\n\n"]))).rstrip()
        messages = [{"role": role, "content": turn} for turn, role in zip(turns, cycle(["user", "assistant"]))]
        return self.tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, tokenize=False, enable_thinking=False
        )

    def reply(self, prompt: str) -> str:
        plain = not self.tokenizer.chat_template
        inputs = self.tokenizer(prompt, return_tensors="pt", add_special_tokens=plain).to(self.network.device)
        tokens = self.network.generate(**inputs, **_GREEDY)[0].tolist()
        if self.continues:
            tokens = tokens[inputs["input_ids"].shape[1] :]
        special = {index for index, token in self.tokenizer.added_tokens_decoder.items() if token.special}
        hidden = special - {self.tokenizer.added_tokens_encoder.get(tag) for tag in ("<think>", "</think>")}
        opened = "<think>" if prompt.rstrip().endswith("<think>") else ""  # some templates open the thought themselves
        return opened + self.tokenizer.decode([token for token in tokens if token not in hidden])


def _question(caption: str, change: str) -> str:
    return f"Image Content: {caption}\nInstruction: {' '.join(change.split())}\nEdited Description:"


def edited_description(reply: str) -> str:
    """What follows the label, or else the first line that is not about the task. Empty if there is none."""
    answer = reply.rpartition("</think>")[2].partition("<think>")[0]
    # A model that only continues the prompt goes on to make up further examples, after its answer.
    own_answer = answer.partition("Image Content:")[0]
    return _description_in(own_answer) or _description_in(answer, labelled_only=True)


def _description_in(answer: str, labelled_only: bool = False) -> str:
    if labelled := _LABEL.search(answer):
        return labelled[1].strip(' *"')
    lines = [] if labelled_only else [line.strip(' \t*"`#-') for line in answer.splitlines()]
    return next((line for line in lines if line and not _ABOUT_THE_TASK.search(line)), "")


class Cirevl(EncoderModel):
    thread_safe = False  # tokenizers are not
    pixels = "8bit"  # captioners take image files

    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        if not self.encoder.reads_text:
            raise InputError("CIReVL searches by text, and this model has no text tower")
        self.preprocessing = replace(self.preprocessing, pad_ratio=1.25)
        self.captioner = Captioner(parts.spec.captioner, parts.device, parts.dtype)
        self.rewriter = Rewriter(parts.spec.rewriter, parts.device, parts.dtype)

    def weights_digest(self) -> str:
        return digest(self.encoder.digest(), module_digest(self.captioner.network, self.rewriter.network))

    def bind(self, request: Request) -> BoundQuery:
        change = phrasings(request.texts)[0]

        @lru_cache(maxsize=4096)  # noisy copies of one image get few distinct captions
        def rewritten(caption: str) -> tuple[str, Tensor]:
            rewrite = self.rewriter(caption, change)
            return rewrite, self.encoder.encode_text([rewrite])[0]

        def h(images: Tensor, _: Generators) -> Tensor:
            return torch.stack([rewritten(caption)[1] for caption in self.captioner(images)])

        def explain(image: Tensor) -> dict[str, str]:
            (caption,) = self.captioner(image[None])
            return {"Caption": caption, "Rewrite": rewritten(caption)[0]}

        return BoundQuery(h, guide=self.guide(request.texts), explain=explain)
