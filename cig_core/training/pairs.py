"""What `train` learns from: pictures, captions, or pairs of them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from cig_core.batches import Batches
from cig_core.data.gallery import scan
from cig_core.data.pictures import SUFFIXES, WHITE, Picture, file_named, unreadable
from cig_core.data.preprocessing import Preprocessing
from cig_core.data.tables import Row, read_table
from cig_core.data.text import normalised, read_text
from cig_core.digests import digest
from cig_core.errors import refuse
from cig_core.models.encoders import Encoder
from cig_core.training.inversion import Examples, Masked, mask

_IMAGE, _CAPTION = ("image", "file_name", "filepath", "path"), ("caption", "text", "title")


@dataclass(frozen=True)
class Batch:
    images: Tensor  # (B, 3, S, S) in [0, 1]
    captions: Sequence[Masked]


Draw = Callable[[np.random.Generator, int], Batch]


class Pairs:
    """A table with the columns image and caption, or a folder that has x.txt beside each x.jpg.

    Either side may be absent, but then from all: `pictures` or `captions` is empty."""

    def __init__(self, path: Path, background: str = WHITE) -> None:
        problems: list[str] = []
        pictures, self.captions = _from_folder(path, problems) if path.is_dir() else _from_table(path, problems)
        self.pictures = [replace(picture, background=background) for picture in pictures]
        self.background = background
        problems += unreadable(self.pictures)
        if not (problems or self.pictures or self.captions):
            problems.append(f"{path}: needs a column named image or caption, or both, and a row")
        refuse(problems)

    def in_words(self) -> str:
        if not self.pictures:
            return f"{len(self.captions):,} texts without pictures"
        return f"{len(self.pictures):,} pictures {'with' if self.captions else 'without'} captions"

    def digest(self) -> str:
        files = [(picture.path.name, picture.path.stat().st_size) for picture in self.pictures]
        rows = [(*(file or ()), caption) for file, caption in zip_longest(files, self.captions)]
        return digest(rows) if self.background == WHITE else digest(rows, self.background)

    def drawer(self, preprocessing: Preprocessing) -> Draw:
        def draw(rng: np.random.Generator, count: int) -> Batch:
            rows = rng.choice(len(self.pictures), min(count, len(self.pictures)), replace=False)
            images = torch.stack([preprocessing(self.pictures[row].load()) for row in rows])
            return Batch(images, [mask(normalised(self.captions[row])) for row in rows])

        return draw

    @torch.no_grad()
    def embedded(self, encoder: Encoder, batches: Batches) -> Examples:
        """The towers are frozen, so each example is embedded once."""
        texts, tower = [normalised(caption) for caption in self.captions], encoder.text_tower()

        def features(rows: range) -> Tensor:
            if not self.pictures:
                return tower.embed([texts[row] for row in rows])
            images = torch.stack([encoder.preprocessing(self.pictures[row].load()) for row in rows])
            return encoder.encode_image(images.to(encoder.device))

        embedded = torch.cat(list(batches.map(features, range(len(self)))))
        if not self.pictures:
            return Examples(embedded, are_texts=True)
        return Examples(embedded, [mask(text) for text in texts] or None)

    def __len__(self) -> int:
        return len(self.pictures or self.captions)


def _from_folder(folder: Path, problems: list[str]) -> tuple[list[Picture], list[str]]:
    for name in ("metadata.jsonl", "metadata.csv"):  # the layout of Hugging Face's ImageFolder
        if (folder / name).is_file():
            return _from_table(folder / name, problems)
    pictures = list(scan(folder).pictures)
    files = [picture.path.with_suffix(".txt") for picture in pictures]
    captions = [read_text(file).strip() for file in files if file.is_file()]
    if captions:
        missing = [picture.path for picture, file in zip(pictures, files, strict=True) if not file.is_file()]
        problems += [f"{path}: has no caption file {path.with_suffix('.txt').name}" for path in missing]
    return pictures, captions


def _from_table(path: Path, problems: list[str]) -> tuple[list[Picture], list[str]]:
    table = read_table(path, lambda cells: sum(cell.strip().lower() in _IMAGE + _CAPTION for cell in cells))
    table.check_above_header(lambda row: any(Path(str(cell)).suffix.lower() in SUFFIXES for cell in row.cells.values()))
    problems += table.problems
    files = _column(table.rows, _IMAGE, problems, may_be_blank=False)
    captions = _column(table.rows, _CAPTION, problems, may_be_blank=bool(files))
    return [Picture(file_named(path.parent, file)) for file in files], captions


def _column(rows: Sequence[Row], names: tuple[str, ...], problems: list[str], may_be_blank: bool) -> list[str]:
    """Empty if the table has no column under any of these names."""
    lowered = [{name.lower(): cell for name, cell in row.cells.items()} for row in rows]
    if not any(name in cells for cells in lowered for name in names):
        return []
    values = []
    for row, cells in zip(rows, lowered, strict=True):
        value = next((cells[name] for name in names if name in cells), None)
        if isinstance(value, str) and (may_be_blank or value.strip()):
            values.append(value)
        else:
            problems.append(f"{row.where}: needs one {names[0]}")
    return values
