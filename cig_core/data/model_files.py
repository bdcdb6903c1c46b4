"""The small files that describe a model, whether it lies in a folder or on the Hugging Face hub."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from cig_core.data.tables import read_json


@dataclass(frozen=True)
class ModelFiles:
    name: str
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

    def config(self, file: str) -> dict[str, Any]:
        """Empty where there is no such file, or it holds no JSON object."""
        config = self.json(file)
        return config if isinstance(config, dict) else {}

    def _path(self, file: str) -> Path | None:
        if not self.is_hub_id:
            return path if (path := Path(self.name, file)).is_file() else None
        if file not in self._found:
            from huggingface_hub import hf_hub_download

            try:
                self._found[file] = Path(hf_hub_download(self.name, file))
            except Exception:  # absent, refused or offline: each has its own type
                self._found[file] = None
        return self._found[file]
