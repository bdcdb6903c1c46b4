"""What a run records about itself, and whether two runs are the same run."""

import os
import platform
import re
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any, Literal

import torch

from certify.samples import EmbeddingSamples, RankSamples
from cig_audit.config.settings import INCIDENTAL, Settings
from cig_audit.execute.session import Session
from cig_audit.prepare.probe import probe, same_answers
from cig_audit.prepare.subject import Subject
from cig_core.credentials import redact
from cig_core.digests import digest, tensor_digest
from reports.records import Provenance

_PACKAGES = ["cig-audit", "torch", "numpy", "scipy", "pillow", "open_clip_torch", "timm", "transformers", "diffusers"]


def stored_settings(settings: Settings) -> dict[str, Any]:
    return settings.model_dump(mode="json") | {"ray": settings.ray and redact(settings.ray)}


def weights_hash(subject: Subject) -> str:
    return digest(subject.model.weights_digest(), subject.denoiser.digest if subject.denoiser else None)


def describe(session: Session) -> Provenance:
    settings, model, inputs = session.context.settings, session.subject.model, session.inputs
    index, texts = inputs.shelf.index, inputs.task.queries[inputs.order[0]].texts
    weights: Literal["named", "demo", "random", "user"] = "demo" if settings.model == "demo" else "named"
    weights = "user" if settings.retriever else "random" if settings.pretrained == "random" else weights
    return Provenance(
        started=datetime.now(UTC).isoformat(timespec="seconds"),
        retriever=_in_words(settings, model.uses_text),
        weights=weights,
        hashes={
            "weights": weights_hash(session.subject),
            "gallery": digest(inputs.shelf.digest(), tensor_digest(torch.from_numpy(index.vectors)) if index else None),
            "queries": inputs.digest(),
        },
        versions=_versions(),
        device=session.device,
        hardware=hardware(model.device) if settings.ray in (None, "local") else "a Ray cluster",
        image_size=model.image_size,
        pixels=model.pixels,
        gallery_size=len(inputs.shelf.gallery),
        planned=len(inputs.order),
        keeps_reference=inputs.task.keeps_reference,
        methods=(RankSamples if model.ranks_only else EmbeddingSamples).methods,
        budgets=settings.budgets,
        repeatable=session.findings.repeatable,
        probe_texts=texts,
        probe=probe(session.subject, texts, settings.sigma[0], session.findings.repeatable),
        notices=(*inputs.task.notices, *session.findings.notices, *_blank_texts(session)),
    )


def _blank_texts(session: Session) -> list[str]:
    blank = sum(not "".join(session.inputs.task.queries[position].texts).strip() for position in session.inputs.order)
    may_read = session.subject.model.uses_text or session.context.settings.retriever
    return [f"The text is empty in {blank:,} of the queries."] if blank and may_read else []


def _in_words(settings: Settings, uses_text: bool) -> str:
    if settings.retriever:
        name, own = Path(settings.retriever).name, ""
    else:
        name = "the demo model" if settings.model == "demo" else _short(settings.model)
        name += f" ({_short(settings.pretrained)})" if settings.pretrained else ""
        own = settings.composer or ("sum" if uses_text else "image")
    if settings.composer in ("cig", "cig-frozen"):
        frozen = ", frozen pseudo-target" if settings.composer == "cig-frozen" else ""
        name += f" with CIG ({'' if settings.retriever else f'on {settings.base}, '}{settings.fusion} fusion{frozen})"
    elif own:
        name += f" with the {own} composer"
    return name + (f", behind the denoiser {Path(settings.denoiser).name}" if settings.denoiser else "")


def _short(name: str) -> str:
    return Path(name).name if os.path.isabs(name) else name


def _versions() -> dict[str, str]:
    versions = {"python": ".".join(platform.python_version_tuple()[:2])}
    for package in _PACKAGES:
        with suppress(PackageNotFoundError):
            versions[package] = version(package)
    return versions


def hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    name = platform.processor() or platform.machine()
    with suppress(OSError, IndexError):
        name = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[0]
    return f"{name}, {torch.get_num_threads()} threads"


def setting_differences(stored: Mapping[str, Any], settings: Settings) -> list[str]:
    """A setting that the stored run does not know had its default."""
    before, now = Settings.model_construct().model_dump(mode="json") | dict(stored), stored_settings(settings)
    return [
        f"{key} was {before[key]}, and is now {now[key]}"
        for key in now
        if key not in INCIDENTAL and before[key] != now[key]
    ]


def content_differences(before: Provenance, now: Provenance, precision: str) -> list[str]:
    found = [f"the {name} changed" for name, value in now.hashes.items() if before.hashes.get(name) != value]
    if before.device != now.device:
        found.append(f"the device was {before.device}, and is now {now.device}; they draw different noise")
    if not found and not same_answers(before.probe, now.probe, precision):
        found.append("the retriever gives other answers than before, so it has changed")
    return found


def version_differences(before: Provenance, now: Provenance) -> list[str]:
    shared = [name for name in now.versions if name in before.versions and before.versions[name] != now.versions[name]]
    return [f"{name} was {before.versions[name]}, and is now {now.versions[name]}" for name in shared]
