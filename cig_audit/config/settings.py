"""The settings of a run. Each is both a flag and a key of audit.toml."""

import os
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar, get_origin

from pydantic import BaseModel, Field, ValidationError, field_validator, model_validator

from cig_core.data.tables import decode, read_bytes
from cig_core.errors import InputError, did_you_mean, refuse
from cig_core.options import option
from cig_core.spec import ModelSpec

Positive = Annotated[float, Field(gt=0)]
Offset = Literal["none", "text", "query"]
Method = Literal["quantile", "text-margin", "retrievalguard", "vote"]
S = TypeVar("S", bound=BaseModel)

_LARGEST_USUAL_SIGMA = 2.0
_GRID = (0.25, 0.5, 1, 2, 4, 8)  # the default ℓ2 budgets, in units of the largest σ


class SearchSettings(ModelSpec):
    """A retriever and what it searches."""

    gallery: Path | None = option(None, "Data", "A folder of images.")
    index: Path | None = option(None, "Data", "Your gallery vectors, as .npy, .safetensors or a FAISS index.")
    ids: Path | None = option(None, "Data", "The id of each row of the index, one a line.")
    keep_reference: bool = option(False, "Data", "Let a reference that is in the gallery take part in its own ranking.")
    batch_size: int | None = option(None, "Machine", "Images at a time. Default: by image size and device.", gt=0)
    cache: bool = option(True, "Machine", "Keep gallery embeddings between runs.")

    @model_validator(mode="after")
    def _consistent_retriever(self) -> Self:
        with_cig = self.composer in ("cig", "cig-frozen")
        if self.retriever and self.composer and not with_cig:
            raise ValueError("--retriever does its own composing; leave out --composer, or use cig to add to it")
        if self.retriever and not with_cig and self.precision != "float32":
            raise ValueError("--precision cannot reach inside --retriever; set the precision in your factory")
        if self.pseudo_targets and self.composer != "cig-frozen":
            raise ValueError("--pseudo-targets are fixed pictures, so they need --composer cig-frozen")
        if self.inversion_weights and not with_cig and self.composer != "inversion":
            raise ValueError("--inversion-weights needs --composer inversion, cig or cig-frozen")
        if (self.generator or self.generator_path or self.unet) and not with_cig:
            raise ValueError("a generator needs --composer cig or cig-frozen")
        return self


class TaskSettings(SearchSettings):
    """A retriever and the queries that it is judged on."""

    queries: Path | None = option(None, "Data", "The queries: CSV, TSV, JSON, JSON Lines or xlsx.")
    encoding: str | None = option(None, "Data", "The queries file's text encoding, if it is not found by itself.")
    dataset: Literal["cirr", "circo", "fashioniq", "genecis"] | None = option(
        None, "Data", "A benchmark, in place of --gallery and --queries."
    )
    data_root: Path | None = option(None, "Data", "The benchmark's folder.")
    split: str = option("val", "Data", "The benchmark's split.")
    category: tuple[str, ...] = option((), "Data", "Only these FashionIQ categories or GeneCIS tasks.")
    subset: int | None = option(None, "Data", "Only this many queries, drawn by the seed.", gt=0)
    skip_missing: bool = option(
        False, "Data", "Leave out a benchmark's missing images, and the queries that need them."
    )
    seed: int = option(0, "Certificates", "Seeds the noise and the order of the queries.", ge=0)

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if self.dataset:
            if not self.data_root:
                raise ValueError("--dataset needs --data-root")
            if self.gallery or self.queries or self.index or self.ids or self.keep_reference:
                raise ValueError(
                    "--dataset brings its own gallery, queries and rule for the reference; leave those out"
                )
        elif not (self.queries and (self.gallery or self.index or self.ids)):
            raise ValueError("give --gallery and --queries, or --dataset and --data-root")
        elif self.data_root or self.category or self.skip_missing:
            raise ValueError("--data-root, --category and --skip-missing need --dataset")
        return self


class Settings(TaskSettings):
    out: Path | None = option(None, "Data", "The run's folder. The same command resumes it.")
    deployed: Literal["plain", "smoothed"] = option("plain", "Retriever", "Which retriever your users reach.")
    denoiser: str | None = option(
        None, "Retriever", "Runs on noisy images: file.py:factory, or diffusers:FOLDER_OR_ID."
    )

    sigma: tuple[Positive, ...] = option((0.25,), "Certificates", "The noise's size on the [0, 1] scale.", min_length=1)
    k: tuple[Annotated[int, Field(ge=1)], ...] = option((1, 5), "Certificates", "The K of top K.", min_length=1)
    n: int = option(10_000, "Certificates", "Noisy samples for each query, σ and offset.", ge=1)
    alpha: float = option(0.001, "Certificates", "The chance that one certificate is wrong.", gt=0, lt=1)
    stop_at_radius: float | None = option(
        None, "Certificates", "Decide only this radius, and stop sampling early.", gt=0
    )
    stop_method: Method | None = option(None, "Certificates", "The method that decides it. Default: quantile.")
    allow_large_sigma: bool = option(False, "Certificates", f"Accept a σ above {_LARGEST_USUAL_SIGMA:g}.")
    offset: tuple[Offset, ...] = option(
        ("none",), "Certificates", "Noise optimisation. query is conditional.", min_length=1
    )
    offset_rate: float = option(0.1, "Certificates", "The offset's step size, η.", gt=0)
    offset_steps: int = option(200, "Certificates", "The offset's steps.", ge=1)
    offset_cap: float | None = option(None, "Certificates", "The offset's largest ℓ2 norm.", gt=0)

    attack: Literal["none", "pgd", "minimal"] = option("pgd", "Attacks", "Fixed budgets, or a search for the smallest.")
    attack_radius: tuple[Positive, ...] = option((), "Attacks", "ℓ2 budgets. Default: σ/4 to 8σ, doubling.")
    attack_linf: tuple[Positive, ...] = option((1.0, 2.0, 4.0, 8.0), "Attacks", "ℓ∞ budgets, in steps of 1/255.")
    attack_steps: int = option(20, "Attacks", "PGD steps for each budget.", ge=1)
    attack_draws: int = option(8, "Attacks", "Noise draws behind each gradient of the smoothed retriever.", ge=1)
    attack_queries: int | None = option(None, "Attacks", "Attack only this many queries, drawn by the seed.", ge=1)
    promote: str | None = option(None, "Attacks", "Also try to push this gallery item into the top K.")

    ray: str | None = option(None, "Machine", "Spread queries over Ray: local, or a cluster's address.")
    ray_workers: int | None = option(None, "Machine", "Ray actors. Default: one for each GPU, or else each CPU.", gt=0)
    ray_file: tuple[Path, ...] = option((), "Machine", "Further files or folders that a plug-in needs on the workers.")
    export: bool = option(False, "Data", "Also write every figure and table to the run's exports folder.")
    dry_run: bool = option(False, "Machine", "Only check the inputs, and estimate the duration and the recall.")

    @field_validator("sigma", "k", "offset", "attack_radius", "attack_linf")
    @classmethod
    def _in_order(cls, values: tuple[Any, ...]) -> tuple[Any, ...]:
        return tuple(sorted(set(values)))

    @model_validator(mode="after")
    def _worth_running(self) -> Self:
        if not self.out and not self.dry_run:
            raise ValueError("give --out, a folder for the run")
        if (sigma := max(self.sigma)) > _LARGEST_USUAL_SIGMA and not self.allow_large_sigma:
            raise ValueError(
                f"σ = {sigma:g} looks like the 0–255 scale, but pixels here lie in [0, 1]: did you mean "
                f"{sigma / 255:.3g}? If not, add --allow-large-sigma"
            )
        if self.alpha ** (1 / self.n) <= 0.5:
            raise ValueError(f"n = {self.n} is too small to certify anything at α = {self.alpha:g}; use 100 or more")
        if self.stop_method and not self.stop_at_radius:
            raise ValueError("--stop-method needs --stop-at-radius")
        if self.promote and self.attack == "none":
            raise ValueError("--promote is an attack; leave out --attack none")
        return self

    @property
    def budgets(self) -> tuple[float, ...]:
        return self.attack_radius or tuple(max(self.sigma) * multiple for multiple in _GRID)


# What a hash stands for, or what cannot change a result beyond rounding. Two runs may differ in these and be one run.
INCIDENTAL = frozenset(
    "out gallery queries index ids data_root encoding inversion_weights unet prompt_inversion pseudo_targets "
    "retriever denoiser model pretrained generator_path captioner rewriter device batch_size cache ray "
    "ray_workers ray_file "
    "export dry_run deployed allow_large_sigma".split()
)
_PATH_OR_NAME = (
    "model",
    "pretrained",
    "retriever",
    "denoiser",
    "generator_path",
    "prompt_model",
    "captioner",
    "rewriter",
)


def read_toml(path: Path) -> dict[str, Any]:
    try:
        values = tomllib.loads(decode(path, read_bytes(path), None, []))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        hint = "; write paths with / or in 'single quotes'" if re.search("Unescaped|hex", str(error)) else ""
        raise InputError(f"{path}: not valid TOML ({error}){hint}") from error
    return _with_underscores(values)


def _with_underscores(values: Mapping[str, Any]) -> dict[str, Any]:
    renamed = {key.replace("-", "_"): value for key, value in values.items()}
    if len(renamed) < len(values):
        raise InputError("a key is given twice, once with - and once with _")
    return renamed


def combine(kind: type[S], file: Path | None, flags: Mapping[str, Any], variant: Mapping[str, Any] | None = None) -> S:
    """Flags win over a [[runs]] `variant`, and that over the file. The file's paths start from its own folder."""
    values: dict[str, Any] = {}
    if file is not None:
        values = {key: value for key, value in read_toml(file).items() if key not in ("gate", "runs")}
        # One audit.toml serves several commands, so a key that only `run` knows is no mistake.
        values = {
            key: value for key, value in values.items() if key in kind.model_fields or key not in Settings.model_fields
        }
        values = anchored(kind, values | _with_underscores(variant or {}), file.parent)
    given = {key: value for key, value in flags.items() if value is not None}
    return validated(kind, values | anchored(kind, given, Path()), f"{file.name}: " if file else "")


def anchored(kind: type[BaseModel], values: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    def anchor(key: str, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [anchor(key, item) for item in value]
        if key not in kind.model_fields or not isinstance(value, str | Path):
            return value
        if "Path" in str(kind.model_fields[key].annotation):
            if not str(value).strip():  # as an unset shell variable leaves it; it would mean the current folder
                raise InputError(f'{key.replace("_", "-")} is empty; give a path, or "." for the current folder')
            return os.path.abspath(folder / os.path.expanduser(value))
        return _anchor_inside(str(value), folder) if key in _PATH_OR_NAME else value

    return {key: anchor(key, value) for key, value in _with_underscores(values).items()}


def _anchor_inside(value: str, folder: Path) -> str:
    """Makes the path absolute in "folder", "diffusers:folder", "file.py:factory" or "NAME@file". Names stay."""
    scheme, colon, rest = value.partition(":")
    if colon and scheme in ("diffusers", "local-dir", "timm", "transformers"):
        return f"{scheme}:{_anchor_inside(rest, folder)}"
    file, colon, factory = value.rpartition(":")
    if colon and file.endswith(".py"):
        return f"{os.path.abspath(folder / file)}:{factory}"
    if value not in ("", "demo", "random", "openai") and os.path.exists(folder / value):
        return os.path.abspath(folder / value)
    return "@".join(_anchor_inside(part, folder) for part in value.split("@")) if "@" in value else value


def validated(kind: type[S], values: Mapping[str, Any], where: str = "") -> S:
    values = _with_underscores(values)
    for key, field in kind.model_fields.items():
        if key in values and get_origin(field.annotation) is tuple and not isinstance(values[key], list | tuple):
            values[key] = [values[key]]
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        problems = []
        for found in error.errors():
            key = str(found["loc"][0]) if found["loc"] else ""
            if found["type"] == "extra_forbidden":
                problems.append(f'{where}unknown key "{key}"{did_you_mean(key, [*kind.model_fields, "gate", "runs"])}')
            elif not key:
                problems.append(found["msg"].removeprefix("Value error, "))
            elif found["type"] == "missing":
                problems.append(f"--{key.replace('_', '-')} is needed")
            elif found["type"] != "too_short" or not values.get(key):
                problems.append(f"{key.replace('_', '-')} = {found['input']!r}: {found['msg']}")
        refuse(problems)
        raise
