"""open_clip models, and their text tower on prompts in which one word is a vector."""

import logging
import tempfile
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import open_clip
import torch
import torch.nn.functional as F
from open_clip import SimpleTokenizer
from open_clip.transform import PreprocessCfg, image_transform_v2, merge_preprocess_dict
from torch import Tensor, nn

from cig_core.data.preprocessing import Preprocessing
from cig_core.errors import InputError, did_you_mean, refusing
from cig_core.models import checkpoints
from cig_core.models.encoders import PREFIX, Encoder, EncoderSpec, Prompts, agree, require_faithful

_ROUNDING = {"float32": 1e-4, "bf16": 1e-1}

_OPENAIS_MARKS = {"input_resolution", "context_length", "vocab_size"}  # numbers among the weights of its archives
_IMAGE_POSITIONS = ("visual.positional_embedding",)


@dataclass(frozen=True)
class TextStates:
    penultimate: Tensor  # (B, L, width), with no final LayerNorm: SDXL's condition
    last: Tensor  # (B, L, width), normalised: SD 1.5's condition
    pooled: Tensor  # (B, d), the projected end token


class OpenClipTower:
    def __init__(self, encoder: "ClipEncoder") -> None:
        self.encoder, self.tokenizer = encoder, encoder.tokenizer
        self.tower = getattr(encoder.module, "text", encoder.module)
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
        return self.states(prompts, length=int(prompts.ends.max()) + 1).pooled

    def empty(self, pad: int, length: int) -> TextStates:
        """The states of the empty prompt."""
        return self.states(self._finished([[self.tokenizer.sot_token_id]], 0, pad, length))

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
        expected = self.encoder.module.encode_text(prompts.tokens)
        try:
            return agree(self._by_shortcut(prompts, None), expected, _ROUNDING[self.encoder.precision])
        except (TypeError, AttributeError, RuntimeError):
            return False

    def _by_shortcut(self, prompts: Prompts, words: Tensor | None) -> Tensor:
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
        x = self._embedded(prompts, None, length)
        found = []
        for block in self.tower.transformer.resblocks:
            found.append(_queries_keys_and_values(block, x)[1:])
            x = block(x, attn_mask=self.tower.attn_mask[:length, :length])
        return found

    def _embedded(self, prompts: Prompts, words: Tensor | None, length: int) -> Tensor:
        x = self.tower.token_embedding(prompts.tokens[:, :length])
        return (x if words is None else prompts.with_words(x, words)) + self.tower.positional_embedding[:length]

    def states(self, prompts: Prompts, words: Tensor | None = None, length: int | None = None) -> TextStates:
        """Without `words`, each prompt keeps the token that is in its slot."""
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


class ClipEncoder(Encoder):
    reads_text = True

    def __init__(self, spec: EncoderSpec, model: Any, tokenizer: Any) -> None:
        config = open_clip.get_model_preprocess_cfg(model)
        size = model.visual.image_size
        height, width = (size, size) if isinstance(size, int) else size
        if height != width:
            raise InputError(f"the model takes {height}×{width} images; only square inputs are supported")
        preprocessing = Preprocessing(height, config["resize_mode"], config["interpolation"])
        super().__init__(spec, model, preprocessing, config["mean"], config["std"])
        self.tokenizer = tokenizer

    def image_features(self, pixels: Tensor) -> Tensor:
        return self.module.encode_image(pixels)

    def text_features(self, texts: Sequence[str]) -> Tensor:
        return self.module.encode_text(self.tokenizer(list(texts)).to(self.device))

    def text_tower(self) -> OpenClipTower:
        return OpenClipTower(self)

    def truncates(self, text: str) -> bool:
        known = isinstance(self.tokenizer, open_clip.SimpleTokenizer)
        return known and len(self.tokenizer.encode(text)) + 2 > self.tokenizer.context_length


def load(spec: EncoderSpec) -> ClipEncoder:
    """The name is built in, a folder or a hub id. `pretrained` is a tag, a checkpoint file or "random"."""
    spec.refuse_any("pooling", "output")
    logging.getLogger("open_clip").setLevel(logging.CRITICAL)  # what it logs, we raise
    name = _library_name(spec.name)
    weights = _weights(name, spec.pretrained)
    with refusing(f"could not load the model {name} ({weights or 'its own weights'})"):
        if isinstance(weights, Path):
            model = _from_file(name, weights, spec.size)
        elif weights == "random":
            model = _create(name, spec.size, load_weights=False)
        else:
            quick_gelu = bool(weights) and open_clip.get_pretrained_cfg(name, weights).get("quick_gelu", False)
            model = _create(name, spec.size, pretrained=weights, require_pretrained=True, force_quick_gelu=quick_gelu)
        encoder = ClipEncoder(spec, model, open_clip.get_tokenizer(name))
        config = PreprocessCfg(**open_clip.get_model_preprocess_cfg(model))
        settings = f"{config.resize_mode}, {config.interpolation}, fill_color {config.fill_color}"
        transform = image_transform_v2(config, is_train=False)
        require_faithful(spec.name, encoder, f"its open_clip transform ({settings})", transform)
    quick = any(type(layer).__name__ == "QuickGELU" for layer in model.modules())
    encoder.facts = {
        "library": "open_clip",
        "activation": "QuickGELU" if quick else "the architecture's, not QuickGELU",
    }
    if isinstance(weights, Path) and ":" not in name:
        encoder.facts["preprocessing from"] = f"the published weights of {name}, since a checkpoint does not record it"
    return encoder


def _library_name(name: str) -> str:
    if name.startswith(("hf-hub:", "local-dir:")):
        return name
    if Path(name).is_dir():
        return f"local-dir:{name}"
    if "/" in name and not name.startswith("ViT-"):
        return f"hf-hub:{name}"
    name = name.replace("/", "-")
    if name not in open_clip.list_models():
        raise InputError(f'unknown model "{name}"{did_you_mean(name, open_clip.list_models())}')
    return name


def _weights(name: str, pretrained: str | None) -> Path | str | None:
    """A file, a tag, "random", or None for what open_clip finds under the name."""
    if pretrained == "random":
        return pretrained
    if ":" in name:
        if pretrained:
            raise InputError(f"{name} carries its own weights; leave out --pretrained")
        scheme, _, folder = name.partition(":")
        file = open_clip.factory._find_checkpoint_in_dir(Path(folder)) if scheme == "local-dir" else None
        return Path(file) if file else None
    tags = open_clip.list_pretrained_tags_by_model(name)
    if (pretrained or "openai") in tags:
        return pretrained or "openai"
    if pretrained and Path(pretrained).is_file():
        return Path(pretrained)
    given = f'"{pretrained}" is neither a tag nor a file' if pretrained else "it needs --pretrained"
    raise InputError(f"model {name}: {given}. Its tags: {', '.join(tags) or 'none'}")


def _create(name: str, size: int | None, **options: Any) -> Any:
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return open_clip.create_model(name, pretrained_text=False, force_image_size=size, weights_only=True, **options)


def _from_file(name: str, path: Path, size: int | None) -> Any:
    create = partial(_create, name, size, load_weights=False, force_preprocess_cfg=_published_preprocessing(name))
    if path.suffix in (".npz", ".npy"):  # big_vision's format
        model = create()
        open_clip.load_checkpoint(model, str(path))
        return model
    saved = checkpoints.read_checkpoint(path)
    weights = checkpoints.weights_in(path, saved, ("state_dict", "model", "model_state_dict"))
    model = create(force_quick_gelu=weights.keys() >= _OPENAIS_MARKS)
    weights = {key: value for key, value in weights.items() if key not in _OPENAIS_MARKS}
    checkpoints.require_same_sizes(path, weights, model, except_for=_IMAGE_POSITIONS if size else ())
    if weights.keys() == saved.keys():
        misfit = open_clip.load_checkpoint(model, str(path), strict=False)
    else:  # open_clip converts other layouts as it loads, and loads only from a file
        with tempfile.TemporaryDirectory() as folder:
            torch.save(weights, plain := Path(folder, "weights.pt"))
            misfit = open_clip.load_checkpoint(model, str(plain), strict=False)
    computed = {key for key, _ in model.named_buffers()}  # TorchScript saves these too, such as the causal mask
    checkpoints.require_exact_fit(path, misfit.missing_keys, set(misfit.unexpected_keys) - computed)
    return model


def _published_preprocessing(name: str) -> dict[str, Any]:
    """A file does not say how its pictures were prepared, and open_clip would take OpenAI's way for any model. We take
    it only where some published weights of this architecture do, and otherwise the commonest way among them."""
    default, tags = asdict(PreprocessCfg()), open_clip.list_pretrained_tags_by_model(name)
    published = [merge_preprocess_dict(default, open_clip.get_pretrained_cfg(name, tag)) for tag in tags]
    if not published or default in published:
        return {}
    return max(published, key=published.count) | {"size": None}
