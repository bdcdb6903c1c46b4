"""A gallery, measured, against which its own items and new uploads are judged."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from functools import cached_property
from math import ceil
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from certify.noise import Stream, seeded
from cig_audit import thumbnails
from cig_audit.audit.provenance import retriever_in_words
from cig_audit.pipeline.inputs import GallerySource, read_gallery
from cig_audit.scan.calibration import FEWEST_ITEMS, Calibration, Values, joint_scores, on_scales
from cig_audit.scan.probes import PAGE, ask, read_probes, towards_texts
from cig_audit.scan.signals import SIGNALS, Copies, PictureSignals, VectorSignals
from cig_audit.settings.commands import ScanSettings, scan_settings
from cig_audit.store import write_whole
from cig_core.batches import Batches, joined
from cig_core.credentials import published
from cig_core.data.gallery import Gallery, Tree
from cig_core.data.pictures import Picture, PictureSource, unreadable
from cig_core.embeddings import Cache, probe_images
from cig_core.errors import InputError, QueryError, refuse, reraising
from cig_core.loading import load_model, usual_torch_modes
from cig_core.objects import objects_named
from cig_core.retriever import unit
from cig_core.students import load_student
from cig_core.students.teacher import Hardened
from reports.export.sarif import Source, as_sarif
from reports.measures.numbers import listed
from reports.scan import HTML, JSON, SARIF, Capture, Scan, ScannedItem, render

_LEAST_SAMPLE = 2_000  # of the gallery, behind the threshold for uploads ...
_ALARMS_IN_SAMPLE = 20  # ... or more, where false alarms are to be rarer
_CHUNK = 8192
_NOTABLE = 2.0  # on a signal's scale, where about one honest item in a hundred lies
_LEAST_USUAL_COSINE = {False: 0.99, True: 0.5}  # between the index and the model, by whether the index is compressed
_LEFT_BY_SYSTEMS = (".DS_Store", "Thumbs.db", "desktop.ini", ".gitkeep")


class Scanner:
    """Measures a gallery once, and then judges pictures against it. The keys are the flags of `cig-audit scan`:

    scanner = cig_audit.Scanner("audit.toml", false_alarms=0.001)
    if scanner.judge(upload).flagged: ...
    """

    @usual_torch_modes()
    @torch.no_grad()
    def __init__(self, settings: str | os.PathLike[str] | None = None, **keys: Any) -> None:
        with objects_named(keys) as named:
            self.settings = scan_settings(None if settings is None else Path(settings), named)
            self._measure_gallery()

    def _measure_gallery(self) -> None:
        source = read_gallery(self.settings.data)
        self.gallery, self._index = source.gallery, source.index
        _require_enough(len(self.gallery), "")
        refuse(unreadable(self.gallery.pictures))
        queries = read_probes(self.settings, self.gallery)
        self.picture_signals = _picture_signals(self.settings)
        self.model = model = self.picture_signals.model
        pictures = self.gallery.pictures
        with reraising(QueryError, InputError, "the retriever failed"):
            self.vectors = self._gallery_vectors(source)
            self.probes = ask(model, queries, self.vectors.shape[1]) if queries else None
            example = pictures[0].load() if pictures else Image.new("RGB", (model.image_size,) * 2, "grey")
            self.towards_texts = towards_texts(model, example, self.probes)
        self._sample_size = max(_LEAST_SAMPLE, ceil(_ALARMS_IN_SAMPLE / self.settings.scan.false_alarms))
        self.copies = Copies.among(self.vectors, self._sample_size)
        _require_enough(len(self.copies.distinct), ", with the copies of a picture counted once")
        self.vector_signals = VectorSignals(self.vectors, self.copies, self.probes, self.towards_texts)

    @usual_torch_modes()
    @torch.no_grad()
    def judge(self, picture: PictureSource) -> ScannedItem:
        """Of a path, a file's content or a PIL image. One that cannot be read raises a ValueError."""
        name = Path(picture).name if isinstance(picture, str | os.PathLike) else ""
        upload = Picture.of(picture, "the picture", self.gallery.background).in_memory()
        with reraising(QueryError, InputError, f"the retriever failed on {name or 'the picture'}"):
            return self._judged({name: upload}, replace(self.picture_signals, cache=None))[0]

    @torch.no_grad()
    def scan_gallery(self) -> Scan:
        rows = np.arange(len(self.gallery))
        values = self._measured(rows)
        calibration = self._calibrated({name: own[self.copies.distinct] for name, own in values.items()})
        return self._scan(self._items(self.gallery.ids, self.vectors, rows, values, calibration), calibration, False)

    @torch.no_grad()
    def scan_uploads(self, uploads: Gallery) -> Scan:
        calibration = self.calibration
        items = self._judged_or_flagged(dict(zip(uploads.ids, uploads.pictures, strict=True)))
        return self._scan(items, calibration, True, uploads.notices)

    @cached_property
    def calibration(self) -> Calibration:
        """For uploads. A seeded sample of a large gallery is enough."""
        values = self._measured(np.sort(self.copies.distinct[: self._sample_size]))
        return self._calibrated({name: own for name, own in values.items() if name != "index"})

    def _gallery_vectors(self, source: GallerySource) -> Tensor:
        """The index's where it has them whole, since those are what is searched."""
        if index := source.index:
            dimension = self.model.embed_gallery(probe_images(self.model)).shape[1]
            if dimension != index.vectors.shape[1]:
                raise InputError(f"the index has dimension {index.vectors.shape[1]}, but the model gives {dimension}")
            if not index.lossy:
                return _unit_rows(index.vectors)
        return self.picture_signals.embed(source.pictures_to_embed())

    def _measured(self, rows: NDArray[np.intp]) -> Values:
        vectors, index = self.vectors if len(rows) == len(self.vectors) else self.vectors[rows], self._index
        values = self.vector_signals.measure(vectors, rows)
        if not self.gallery.pictures:
            return values
        pictures = [self.gallery.pictures[row] for row in rows]
        if index is None:
            return {**values, **self.picture_signals.measure(pictures, vectors)}
        own = vectors if index.lossy else self.picture_signals.embed(pictures)
        cosines = (own * _unit_rows(index.vectors[rows])).sum(dim=1)
        if (usual := float(cosines.median())) < _LEAST_USUAL_COSINE[index.lossy]:
            raise InputError(
                f"the index disagrees with the model on most pictures (median cosine {usual:.3f}). Check the model, "
                "its preprocessing, --background and the order of --ids"
            )
        return {**values, **self.picture_signals.measure(pictures, own), "index": 1 - cosines.numpy()}

    def _calibrated(self, values: Values) -> Calibration:
        least_units = {name: signal.least_unit for name, signal in SIGNALS.items()}
        return Calibration.of(values, least_units, self.settings.scan.false_alarms, self.copies.most_distinct)

    def _judged_or_flagged(self, files: dict[str, Picture]) -> list[ScannedItem]:
        """One that cannot be read or embedded is flagged, so that it neither gets in nor holds up the others."""
        pictures = list(files.values())
        try:
            for picture in pictures:
                if not picture.path.is_file():  # reading a pipe would never end
                    raise InputError("it is not a file that can be read")
            return self._judged(files, self.picture_signals)
        except (InputError, QueryError) as error:
            if len(files) > 1:
                return [item for name in files for item in self._judged_or_flagged({name: files[name]})]
            cause = published(str(error).replace(f"{pictures[0].path}: ", ""))
        (name,) = files
        reason = f"It could not be judged: {cause}."
        score = self.calibration.threshold
        return [ScannedItem(id=name, score=score, flagged=True, reasons=(reason,), beyond_strict=False, signals={})]

    def _judged(self, files: dict[str, Picture], signals: PictureSignals) -> list[ScannedItem]:
        pictures, rows = list(files.values()), np.full(len(files), -1)
        vectors = signals.embed(pictures, "Uploads")
        values = {**self.vector_signals.measure(vectors, rows), **signals.measure(pictures, vectors)}
        return self._items(list(files), vectors, rows, values, self.calibration)

    def _items(
        self, names: Sequence[str], vectors: Tensor, rows: NDArray[np.intp], values: Values, calibration: Calibration
    ) -> list[ScannedItem]:
        scaled, items = on_scales(values, calibration.scales), []
        table = np.stack(list(scaled.values()), axis=1).astype(float).round(2)
        for i, (name, score) in enumerate(zip(names, joint_scores(scaled).tolist(), strict=True)):
            flagged, signals = score > calibration.threshold, dict(zip(scaled, table[i].tolist(), strict=True))
            captures = self._captures(vectors[i : i + 1], rows[i : i + 1]) if flagged else ()
            original = self.copies.original[rows[i]] if rows[i] >= 0 else rows[i]
            items.append(
                ScannedItem(
                    id=name,
                    score=round(score, 4),
                    flagged=flagged,
                    reasons=_reasons(signals, flagged),
                    beyond_strict=score > calibration.strict_threshold,
                    signals=signals,
                    captures=captures,
                    copy_of=None if original == rows[i] else self.gallery.ids[original],
                )
            )
        return items

    def _captures(self, vector: Tensor, row: NDArray[np.intp]) -> tuple[Capture, ...]:
        if (first_places := self.vector_signals.first_places) is None:
            return ()
        places = zip(first_places.probes.queries, first_places.places(vector, row)[0].tolist(), strict=True)
        found = [Capture(query=q.id, text=" | ".join(q.texts), place=int(p)) for q, p in places if p <= PAGE]
        return tuple(sorted(found, key=lambda capture: capture.place))

    def _scan(
        self, items: list[ScannedItem], calibration: Calibration, uploads: bool, told: Sequence[str] = ()
    ) -> Scan:
        rate = self.settings.scan.false_alarms
        distinct = self.copies.most_distinct
        notices = [*told, *self.gallery.notices, *(self._index.notices if self._index else ())]
        if rate * distinct < 1:
            notices.append(
                f"{distinct:,} different pictures are too few to measure so rare a false alarm. The thresholds are "
                "raised to allow for that, so a planted picture is missed more easily."
            )
        notices += [
            f"The signal “{signal.title}” needs {signal.needs}."
            for name, signal in SIGNALS.items()
            if signal.needs and name not in calibration.scales and not (uploads and name == "index")
        ]
        return Scan(
            date=datetime.now(UTC).isoformat(timespec="seconds"),
            retriever=retriever_in_words(self.settings.retriever, self.model.uses_text),
            uploads=uploads,
            gallery_size=len(self.gallery),
            distinct=distinct,
            probes=len(self.probes.queries) if self.probes else 0,
            false_alarms=rate,
            threshold=calibration.threshold,
            strict_threshold=calibration.strict_threshold,
            signals={name: signal.title for name, signal in SIGNALS.items() if name in calibration.scales},
            notices=tuple(published(notices)),
            items=sorted(items, key=lambda item: (not item.flagged, -item.score)),
        )


def _require_enough(items: int, how_counted: str) -> None:
    if items < FEWEST_ITEMS:
        raise InputError(
            f"a scan judges each item by the others, so it needs {FEWEST_ITEMS} or more; there are {items}{how_counted}"
        )


def _picture_signals(settings: ScanSettings) -> PictureSignals:
    with seeded(Stream.of("load")):  # as in an audit, where a factory makes random weights
        model = load_model(settings.retriever)
    if not model.embeds:
        raise InputError("a scan needs the gallery's vectors, and this retriever returns only ranked ids")
    folder = settings.scan.hardened
    return PictureSignals(
        model,
        settings.machine.batch_size or Batches.size_for(model.image_size, model.device),
        Cache(model, settings.retriever.precision) if settings.machine.cache else None,
        Hardened(model, load_student(folder, model.device)) if folder else None,
    )


def _unit_rows(vectors: NDArray[np.float32]) -> Tensor:
    parts = torch.from_numpy(vectors).split(_CHUNK)
    return joined((unit(part, "a vector of the index") for part in parts), len(vectors))


def _reasons(signals: dict[str, float], flagged: bool) -> tuple[str, ...]:
    """Strongest first. A flagged item also gives each that adds much to its score."""
    least = min(_NOTABLE, max(signals.values()) / 2) if flagged else _NOTABLE
    notable = sorted((name for name, value in signals.items() if value >= least), key=lambda name: -signals[name])
    return tuple(SIGNALS[name].reason for name in notable)


def scan_into(out: Path, new: Path | None, config: Path | None, flags: Mapping[str, Any]) -> Scan:
    if out.is_file():
        raise InputError(f"{out} is a file; --out needs a folder")
    if new and out.resolve().is_relative_to(new.resolve()):
        raise InputError(f"--out {out} is inside --new, where its files would be judged as uploads; choose another")
    uploads = _uploads(new, scan_settings(config, flags).data.background) if new else None
    scanner = Scanner(config, **flags)
    found = scanner.scan_gallery() if uploads is None else scanner.scan_uploads(uploads)

    judged = scanner.gallery if uploads is None else uploads
    references = {query.id: query.reference for query in scanner.probes.queries} if scanner.probes else {}

    def of_item(name: str) -> bytes | None:
        return _thumbnail(judged.pictures[judged.rows[name]]) if judged.pictures else None

    findings = found.findings()
    content = found.model_dump(mode="json") | {"findings": [each.model_dump(mode="json") for each in findings]}
    write_whole(out / JSON, json.dumps(content, ensure_ascii=False, allow_nan=False))
    write_whole(out / SARIF, as_sarif([Source("scan" if uploads is None else "uploads", findings, JSON)]))
    write_whole(out / HTML, render(found, of_item, lambda name: _thumbnail(references[name])))
    return found


def _uploads(folder: Path, background: str) -> Gallery:
    """Every file, whatever its name: one that was passed over would be admitted without being judged."""
    tree = Tree(folder, is_listed=lambda name: True)
    refuse(tree.problems)
    pictures, litter = {}, []
    for path in sorted(parent / name for parent, names in tree.files.items() for name in names):
        name = os.fsencode(path.relative_to(folder).as_posix()).decode(errors="backslashreplace")
        if path.name in _LEFT_BY_SYSTEMS and path.is_file() and Picture(path).problem():
            litter.append(name)
        else:
            pictures[name] = Picture(path, background=background)
    if not pictures:
        raise InputError(f"{folder}: holds no files to judge")
    notices = (f"Passed over, as a system's files that are no pictures: {listed(litter)}.",) if litter else ()
    return Gallery(list(pictures), list(pictures.values()), background, notices)


def _thumbnail(picture: Picture) -> bytes | None:
    try:
        return thumbnails.encode(picture.load())
    except InputError:  # it has changed since
        return None
