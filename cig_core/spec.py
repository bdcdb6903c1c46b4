"""Says which retriever to load. It is plain data, so that it can be stored, compared and sent to a worker."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from pydantic import PositiveFloat, field_validator, model_validator

from cig_core.options import Need, Options, location, option
from cig_core.registry import kinds
from cig_core.service_spec import ServiceSpec, placeholders

if TYPE_CHECKING:
    BaseComposer = str
    Composer = str
else:
    BaseComposer = Literal[*kinds("composer")]
    Composer = Literal[*kinds("composer"), *kinds("wrapper")]

PREPROCESSING_FLAGS = ("image_mean", "image_std", "image_interpolation", "image_resize_mode", "image_crop_share")


def _with_cig(given: Mapping[str, Any]) -> bool:
    return given["composer"] in ("cig", "cig-frozen")


def _own_composer(given: Mapping[str, Any]) -> str | None:
    """The one that is used, alone or under CIG. None for a plug-in or a service."""
    if given["retriever"] or given["service"]:
        return None
    return str(given["base"] if _with_cig(given) else given["composer"] or "sum")


def _composer(name: str) -> Need:
    return Need(f"--composer {name}", lambda given: _own_composer(given) == name)


_MODEL = Need(
    "a --model, whose place --retriever or --service takes", lambda given: _own_composer(given) or _with_cig(given)
)
_TEXT_VECTOR = Need(
    "--composer sum", lambda given: _own_composer(given) == "sum" or given.get("guard") or given.get("transfer_from")
)
_CIG = Need("--composer cig", _with_cig)
_CIG_ON_A_MODEL = Need("--composer cig on a --model", lambda given: _with_cig(given) and _own_composer(given))
_GENERATOR = Need("CIG's generator", lambda given: _with_cig(given) or given.get("part") == "generator")
_INVERSION_NETWORK = Need(
    "textual inversion or CIG's generator",
    lambda given: _own_composer(given) == "inversion" or _GENERATOR.is_met(given),
)


class ModelSpec(Options):
    model: str = location(
        "ViT-B-32",
        "An open_clip name, a hub id, a folder, timm:NAME, transformers:NAME, an ONNX file, or demo.",
        needs=_MODEL,
        heading="Retriever",
    )
    pretrained: str | None = location(
        None, "A tag, a checkpoint file, or random. Default: OpenAI's weights.", needs=_MODEL
    )
    image_size: int | None = option(None, "Input side in pixels, if not the model's own.", gt=0, le=4096, needs=_MODEL)
    composer: Composer | None = option(
        None, "How image and text combine. Default: sum, or image for a model with no text tower.", needs=_MODEL
    )
    text_weight: float = option(1.0, "The length of the text vector in the sum composer.", ge=0, needs=_TEXT_VECTOR)
    retriever: str | None = location(None, "Your own: path/to/file.py:factory or package.module:factory.")
    service: ServiceSpec | None = location(None, "A retriever behind HTTP: a TOML file with [service].")
    pixels: Literal["float", "clip", "8bit"] | None = option(
        None, "Clip noisy images to [0, 1], or round them to 8 bits too. Default: what the retriever asks for."
    )
    device: str = option("auto", "cpu, cuda or cuda:N. auto takes CUDA where there is one.", may_change=True)
    precision: Literal["float32", "bf16"] = option("float32", "Part of the certified function.", needs=_MODEL)

    image_mean: tuple[float, ...] = option(
        (),
        "Subtracted from [0, 1] pixels: one value, or red, green and blue. Default: the model's own.",
        heading="Encoder",
    )
    image_std: tuple[PositiveFloat, ...] = option((), "Then divides them. Default: the model's own.")
    image_interpolation: Literal["nearest", "bilinear", "bicubic", "lanczos"] | None = option(
        None, "How pictures are resampled. Default: the model's own."
    )
    image_resize_mode: Literal["shortest", "squash", "longest"] | None = option(
        None, "Fit the short side and crop, squash, or fit the long side and pad. Default: the model's own."
    )
    image_crop_share: float | None = option(
        None, "The share of the resized side that the crop keeps. Default: the model's own.", ge=0.1, le=1
    )
    pooling: Literal["cls", "mean", "max", "pooler"] | None = option(
        None, "How an image-only model's tokens become one vector. Default: the model's own."
    )
    onnx_output: str | None = option(None, "The embedding's name, in an ONNX file with several outputs.")

    inversion: Literal["searle", "lincir", "pic2word"] = option(
        "lincir",
        "Whose prompt template and preprocessing the inversion composer uses.",
        needs=_composer("inversion"),
        heading="CIG",
    )
    inversion_weights: Path | None = location(None, "The inversion network's checkpoint.", needs=_INVERSION_NETWORK)
    base: BaseComposer = option(
        "inversion", "The composer that CIG adds to, unless --retriever is given.", needs=_CIG_ON_A_MODEL
    )
    generator: Literal["sd15", "sdxl", "sdxl-turbo", "demo"] | None = option(
        None, "The diffusion pipeline. Default: demo for the demo model, else sdxl-turbo.", needs=_GENERATOR
    )
    generator_path: str | None = location(
        None, "A diffusers folder or hub id, in place of the published one.", needs=_GENERATOR
    )
    unet: Path | None = location(None, "A folder with a fine-tuned UNet.", needs=_GENERATOR)
    prompt_model: tuple[str, ...] = location(
        (),
        "The CLIP models that condition the generator, as NAME or NAME@WEIGHTS. Default: the pipeline's own.",
        needs=_GENERATOR,
    )
    prompt_inversion: tuple[Path, ...] = location(
        (), "An inversion checkpoint for each of those CLIP models.", needs=_GENERATOR
    )
    generator_steps: int | None = option(None, "Denoising steps. Default: the pipeline's.", gt=0, needs=_CIG)
    guidance: float | None = option(None, "Classifier-free guidance scale. Default: the pipeline's.", ge=0, needs=_CIG)
    generator_gradient: Literal["auto", "full", "none"] = option(
        "auto", "Whether attacks differentiate through the generator. auto: up to 8 steps.", needs=_CIG
    )
    fusion: Literal["text", "token", "image"] = option("text", "Where the pseudo-target joins the query.", needs=_CIG)
    fusion_weight: float = option(0.5, "λ, the pseudo-target's weight.", ge=0, needs=_CIG)
    pseudo_targets: Path | None = location(None, "A folder of pseudo-targets named by query id, for cig-frozen.")

    instruction: str = option(
        "Find the image that shows this one with the change described.",
        "GME's instruction for queries.",
        needs=_composer("gme"),
        heading="GME and CIReVL",
    )
    captioner: str = location(
        "Salesforce/blip2-flan-t5-xl", "CIReVL's transformers captioner.", needs=_composer("cirevl")
    )
    rewriter: str = location(
        "Qwen/Qwen2.5-1.5B-Instruct", "CIReVL's transformers instruction model.", needs=_composer("cirevl")
    )

    @field_validator("image_mean", "image_std")
    @classmethod
    def _one_value_or_three(cls, values: tuple[float, ...]) -> tuple[float, ...]:
        if len(values) not in (0, 1, 3):
            raise ValueError("give one value, or three: red, green and blue")
        return values

    @model_validator(mode="before")
    @classmethod
    def _defaults_of_gme(cls, values: Any) -> Any:
        gme = isinstance(values, dict) and "gme" in (values.get("composer"), values.get("base"))
        return {"model": "Alibaba-NLP/gme-Qwen2-VL-2B-Instruct", "precision": "bf16"} | values if gme else values

    @property
    def is_users_own(self) -> bool:
        """A plug-in or a service, which takes the place of --model."""
        return bool(self.retriever or self.service)

    @property
    def may_read_text(self) -> bool:
        """Only the maker of a plug-in knows. A service can if it is sent the text."""
        return "text" in placeholders([self.service.url, self.service.fields]) if self.service else bool(self.retriever)
