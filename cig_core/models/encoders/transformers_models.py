"""Encoders from transformers, with one tower or two."""

import inspect
import posixpath
import re
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from cig_core.errors import InputError, in_brief, refusing
from cig_core.models import encoders
from cig_core.models.checkpoints import require_exact_fit
from cig_core.models.encoders import PREFIX, PROBE_TEXT, Embeddings, Encoder, EncoderSpec, Prompts, TextTower
from cig_core.models.encoders.transformers_processors import ImageProcessor
from cig_core.registry import ModelFiles

_PLACEHOLDER, _OTHER_WORD = "red", "blue"  # each is one token in every published vocabulary
_ROUNDING = {"float32": 1e-3, "bf16": 1e-1}
_POOLINGS = {
    "projection": "the projection (image_embeds)",
    "pooler": "the model's pooler (pooler_output)",
    "cls": "the class token",
    "classifier": "the classifier's input",
    "mean": "the mean of the patches",
    "max": "the maximum over the patches",
}


class Tokenizer:
    """Prepares text as the model was trained. SigLIP saw lower case, padded to full length, and reads the last
    position, so any other padding gives another embedding."""

    def __init__(self, name: str, subfolder: str, config: Any) -> None:
        own = transformers.AutoTokenizer.from_pretrained(name, subfolder=subfolder, trust_remote_code=False)
        if set(own.get_vocab()) <= set(own.all_special_tokens):  # what transformers makes where the files are absent
            raise ValueError("it has no vocabulary")
        self.own, self.is_siglip = own, config.model_type.startswith("siglip")
        self.length = min(own.model_max_length, getattr(config, "max_position_embeddings", own.model_max_length))
        self._lock = threading.Lock()  # each call changes the tokenizer's settings

    def __call__(self, texts: Sequence[str]) -> Any:
        padding = "max_length" if self.is_siglip else "longest"
        with self._lock:
            return self.own(
                self._cased(texts), padding=padding, truncation=True, max_length=self.length, return_tensors="pt"
            )

    def truncates(self, text: str) -> bool:
        with self._lock:
            return len(self.own(self._cased([text])).input_ids[0]) > self.length

    def in_words(self) -> str:
        return f"lower case, padded to {self.length} tokens" if self.is_siglip else f"up to {self.length} tokens"

    def _cased(self, texts: Sequence[str]) -> list[str]:
        return [text.lower() if self.is_siglip else text for text in texts]


class TwoTowerEncoder(Encoder):
    def __init__(self, spec: EncoderSpec, model: Any, processor: ImageProcessor, subfolder: str) -> None:
        spec.refuse_any("pooling")
        super().__init__(spec, model, processor.preprocessing(), *processor.normalisation())
        self._run = _at_any_size(model.get_image_features, model.config)
        self.facts["pooling"] = "the model's own (image_embeds)"
        try:
            self.tokenizer = Tokenizer(spec.name, subfolder, model.config.text_config)
        except Exception as error:  # each kind of tokenizer fails in its own way without its files
            self.text_problem = f"{spec.name} has a text tower, but no tokenizer ({in_brief(error)})"
        else:
            self.reads_text = True
            self.facts["text"] = self.tokenizer.in_words()

    def image_features(self, pixels: Tensor) -> Tensor:
        return self._run(pixels).pooler_output

    def text_features(self, texts: Sequence[str]) -> Tensor:
        return self.module.get_text_features(**self.tokenizer(texts).to(self.device)).pooler_output

    def library_embeddings(self, pixels: Tensor) -> Embeddings:
        if not self.reads_text:
            return super().library_embeddings(pixels)
        options = {"padding": "max_length", "truncation": True, "max_length": self.tokenizer.length}
        tokens = self.tokenizer.own([PROBE_TEXT], return_tensors="pt", **options).to(self.device)
        output = _at_any_size(partial(self.module.forward, **tokens), self.module.config)(pixels)
        return Embeddings(output.image_embeds, output.text_embeds)

    def text_tower(self) -> TextTower:
        return TransformersTower(self) if self.reads_text else super().text_tower()

    def truncates(self, text: str) -> bool:
        return self.tokenizer.truncates(text)


class TransformersTower:
    def __init__(self, encoder: TwoTowerEncoder) -> None:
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
        x = prompts.with_words(self.tower.embeddings.token_embedding(prompts.tokens), words)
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
        if not encoders.agree(ours, theirs, _ROUNDING[self.encoder.precision]):
            raise InputError("textual inversion cannot follow this text tower: its embeddings differ from ours")


class OneTowerEncoder(Encoder):
    def __init__(self, spec: EncoderSpec, model: Any, processor: ImageProcessor) -> None:
        preprocessing = processor.preprocessing()
        has_task_head = re.search("For[A-Z][a-z]", type(model).__name__)  # such as ViTForImageClassification
        network = model.base_model if has_task_head else model
        blank = torch.zeros(1, 3, preprocessing.size, preprocessing.size, device=spec.device)
        available = _available_poolings(network, _at_any_size(network.forward, model.config)(blank))
        if spec.pooling not in (None, *available):
            choices = ", ".join(each for each in available if each != "projection")
            raise InputError(f'{spec.name} has no pooling "{spec.pooling}"; it offers {choices or "only its own"}')
        self.pooling = spec.pooling or _own_pooling(model, network, available)
        if self.pooling == "classifier":
            network, model.classifier = model, nn.Identity()
        super().__init__(spec, network, preprocessing, *processor.normalisation())
        self._run = _at_any_size(network.forward, model.config)
        is_usual = self.pooling in ("pooler", "cls") and self.pooling == available[0]
        self.variant = "" if is_usual else self.pooling
        self.facts["pooling"] = _POOLINGS[self.pooling]

    def image_features(self, pixels: Tensor) -> Tensor:
        output = self._run(pixels)
        if self.pooling == "projection":
            return output.image_embeds
        if self.pooling == "pooler":
            return output.pooler_output.flatten(1)
        if self.pooling == "classifier":
            return output.logits  # the classifier was taken out
        if self.pooling == "cls":
            return output.last_hidden_state[:, 0]
        patches = output.last_hidden_state
        if patches.ndim == 4:
            patches = patches.flatten(2).transpose(1, 2)
        elif _has_class_token(self.module):  # it and any registers come first
            patches = patches[:, -((pixels.shape[-1] // self.module.config.patch_size) ** 2) :]
        return patches.mean(dim=1) if self.pooling == "mean" else patches.amax(dim=1)


def load_whole(kind: Any, name: str, dtype: torch.dtype, subfolder: str = "") -> Any:
    """A frozen model whose weights are exactly its checkpoint's, where transformers would only warn."""
    _quieten()
    if ModelFiles(name).has(posixpath.join(subfolder, "adapter_config.json")):  # applied only where peft is installed
        raise InputError(f"{name} holds a PEFT adapter; merge it into the model with merge_and_unload(), and save that")
    with refusing(f"could not load the transformers model {name}"):
        model, info = kind.from_pretrained(
            name, subfolder=subfolder, dtype=dtype, output_loading_info=True, trust_remote_code=False
        )
    # The tanh pooler is no part of a trained ViT: some checkpoints carry one, and some classes expect one.
    missing, unused = (
        [key for key in info[keys] if "pooler.dense." not in key] for keys in ("missing_keys", "unexpected_keys")
    )
    require_exact_fit(name, missing, unused)
    for key in info["missing_keys"]:
        model.get_submodule(key.partition("pooler.dense.")[0].rstrip(".")).pooler = None
    return model.eval().requires_grad_(False)


def load(spec: EncoderSpec, subfolder: str = "") -> Encoder:
    spec.refuse_any("pretrained", "output")
    model = load_whole(_saved_class(spec.name, subfolder), spec.name, torch.float32, subfolder).to(spec.device)
    with refusing(f"{spec.name} has no image processor, so it is no image encoder"):
        own = transformers.AutoImageProcessor.from_pretrained(spec.name, subfolder=subfolder, trust_remote_code=False)
    processor = ImageProcessor(spec.name, own)
    with refusing(f"{spec.name} ({type(model).__name__}, with {processor.in_words()}) could not embed a picture"):
        if hasattr(model, "get_image_features") and hasattr(model, "get_text_features"):
            encoder: Encoder = TwoTowerEncoder(spec, model, processor, subfolder)
        else:
            encoder = OneTowerEncoder(spec, model, processor)
        encoders.require_faithful(spec.name, encoder, processor.in_words(), processor.pixels)
    encoder.facts = {"library": f"transformers ({type(model).__name__})"} | encoder.facts
    size = spec.size or encoder.preprocessing.size
    encoder.preprocessing = replace(encoder.preprocessing, size=size)
    with refusing(f"{spec.name} cannot take pictures of {size} × {size}"):
        encoder.encode_image(torch.zeros(1, 3, size, size, device=spec.device))
    return encoder


def _quieten() -> None:
    transformers.logging.set_verbosity_error()
    # Not disable_progress_bar(), which would hide the hub's downloads too.
    transformers.logging.set_tqdm_hook(lambda bar, args, options: bar(*args, **options | {"disable": True}))


def _saved_class(name: str, subfolder: str) -> Any:
    """AutoModel would drop a projection or a head without a word."""
    _quieten()
    with refusing(f"could not load the transformers model {name}"):
        config = transformers.AutoConfig.from_pretrained(name, subfolder=subfolder, trust_remote_code=False)
        return getattr(transformers, (config.architectures or ["AutoModel"])[0], transformers.AutoModel)


def _at_any_size(function: Callable[..., Any], config: Any) -> Callable[[Tensor], Any]:
    """Interpolates the positions where the picture is not of the size that the model was trained at."""
    own_size = getattr(getattr(config, "vision_config", config), "image_size", None)
    can_interpolate = "interpolate_pos_encoding" in inspect.signature(function).parameters

    def run(pixels: Tensor) -> Any:
        if can_interpolate and pixels.shape[-1] != own_size:
            return function(pixel_values=pixels, interpolate_pos_encoding=True)
        return function(pixel_values=pixels)

    return run


def load_sentence_model(spec: EncoderSpec) -> Encoder:
    """modules.json lists the model, and then the layers that its embeddings pass through."""
    files = ModelFiles(spec.name)
    listed, config = files.json("modules.json"), files.config("config_sentence_transformers.json")
    with refusing(f"{spec.name}: modules.json is not sentence-transformers' list of modules"):
        subfolder = listed[0]["path"]
        later = [module["type"].rpartition(".")[2] for module in listed[1:]]
    changing = [f"sets {key}" for key in ("default_prompt_name", "truncate_dim") if config.get(key)]
    changing += [f"passes its embeddings through {kind}" for kind in later if kind != "Normalize"]
    if changing:
        raise InputError(
            f"{spec.name} {' and '.join(changing)}, which cig-audit does not follow. Wrap it in a --retriever"
        )
    return load(spec, subfolder)


def _available_poolings(network: Any, output: Any) -> list[str]:
    """Those that the network offers, the library's first."""
    states = getattr(output, "last_hidden_state", None)
    offered = {
        "projection": getattr(output, "image_embeds", None) is not None,
        "pooler": getattr(output, "pooler_output", None) is not None,
        "cls": states is not None and states.ndim == 3 and _has_class_token(network),
        "mean": states is not None,
        "max": states is not None,
    }
    return [pooling for pooling, is_offered in offered.items() if is_offered]


def _own_pooling(model: Any, network: Any, available: list[str]) -> str:
    """The one that the model was trained with. ViT's tanh pooler is not: its classifiers read the class token."""
    tanh_pooler = isinstance(getattr(getattr(network, "pooler", None), "dense", None), nn.Linear)
    for pooling in ("projection", "cls") if tanh_pooler else ("projection", "pooler", "cls"):
        if pooling in available:
            return pooling
    if type(model).__name__.endswith("ForImageClassification") and type(model.classifier) is nn.Linear:
        return "classifier"
    if "mean" not in available:
        raise InputError(f"a {type(model).__name__} gives no embedding of a picture; wrap it in a --retriever")
    return "mean"


def _has_class_token(network: Any) -> bool:
    return any(name.endswith(("cls_token", "class_embedding")) for name, _ in network.named_parameters())
