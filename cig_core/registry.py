"""The one table from a kind of model to its loader. A loader's module is imported only when it is needed."""

import pkgutil
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from cig_core.data.tables import read_json
from cig_core.errors import in_brief

# What a loader takes, and what it returns:
#   encoder    EncoderSpec -> Encoder
#   composer   Parts -> Model
#   wrapper    (Parts, the retriever that it adds to) -> Model; it too is chosen by --composer
#   denoiser   (name, device) -> Denoiser
Role = Literal["encoder", "composer", "wrapper", "denoiser"]


@dataclass(frozen=True)
class ModelFiles:
    name: str
    failures: list[str] = field(default_factory=list)  # why the hub did not give a file that it may have
    _found: dict[str, Path | None] = field(default_factory=dict)

    @property
    def is_folder(self) -> bool:
        return Path(self.name).is_dir()

    @property
    def is_hub_id(self) -> bool:
        return "/" in self.name and not Path(self.name).exists()

    def has(self, file: str) -> bool:
        return self._path(file) is not None

    def json(self, file: str) -> Any:
        """None where there is no such file."""
        path = self._path(file)
        return None if path is None else read_json(path)

    def config(self, file: str = "config.json") -> dict[str, Any]:
        """Empty where there is no such file, or it holds no JSON object."""
        config = self.json(file)
        return config if isinstance(config, dict) else {}

    def _path(self, file: str) -> Path | None:
        if not self.is_hub_id:
            return path if (path := Path(self.name, file)).is_file() else None
        if file not in self._found:
            from huggingface_hub import errors, hf_hub_download

            try:
                self._found[file] = Path(hf_hub_download(self.name, file))
            except Exception as error:  # absent, refused or offline: each has its own type
                self._found[file] = None
                if not isinstance(error, errors.RemoteEntryNotFoundError):
                    self.failures.append(in_brief(error))
        return self._found[file]


@dataclass(frozen=True)
class Loader:
    role: Role
    kind: str  # what the user writes: --composer KIND, --model KIND:NAME or --denoiser KIND:NAME
    function: str  # "module:name"; a leading dot stands for cig_core.models
    claims: Callable[[ModelFiles], bool] = lambda files: False  # a name without a kind goes to the first that claims it

    def __call__(self, *arguments: Any) -> Any:
        name = f"cig_core.models{self.function}" if self.function.startswith(".") else self.function
        return pkgutil.resolve_name(name)(*arguments)


def _is_open_clip(files: ModelFiles) -> bool:
    built_in = not files.is_folder and ("/" not in files.name or files.name.startswith("ViT-"))
    return built_in or files.name.startswith(("hf-hub:", "local-dir:")) or files.has("open_clip_config.json")


LOADERS = [
    Loader("encoder", "onnx", ".encoders.onnx_models:load", lambda files: files.name.lower().endswith(".onnx")),
    Loader("encoder", "open_clip", ".encoders.clip:load", _is_open_clip),
    Loader(
        "encoder",
        "sentence-transformers",
        ".encoders.transformers_models:load_sentence_model",
        lambda files: files.has("modules.json"),
    ),
    Loader("encoder", "timm", ".encoders.timm_models:load", lambda files: "architecture" in files.config()),
    Loader(
        "encoder", "transformers", ".encoders.transformers_models:load", lambda files: "model_type" in files.config()
    ),
    Loader("composer", "image", ".composers:ImageOnly"),
    Loader("composer", "text", ".composers:TextOnly"),
    Loader("composer", "sum", ".composers:Sum"),
    Loader("composer", "inversion", ".composers.inversion:Inversion"),
    Loader("composer", "gme", ".composers.gme:Gme"),
    Loader("composer", "cirevl", ".composers.cirevl:Cirevl"),
    Loader("wrapper", "cig", ".composers.cig:Cig"),
    Loader("wrapper", "cig-frozen", ".composers.cig:Cig"),
    Loader("denoiser", "diffusers", ".denoisers:load"),
]


def kinds(role: Role) -> tuple[str, ...]:
    return tuple(loader.kind for loader in LOADERS if loader.role == role)


def loader_of(role: Role, kind: str) -> Loader:
    return next(loader for loader in LOADERS if (loader.role, loader.kind) == (role, kind))


def identify(role: Role, name: str) -> tuple[Loader | None, ModelFiles]:
    """The loader that `name` asks for or that claims it, and the files under the name without its kind."""
    kind, colon, rest = name.partition(":")
    if colon and kind in kinds(role):
        return loader_of(role, kind), ModelFiles(rest)
    files = ModelFiles(name)
    return next((loader for loader in LOADERS if loader.role == role and loader.claims(files)), None), files
