"""What a run records about itself, and whether two runs are the same run."""

import os
import platform
import re
import subprocess
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Literal

import torch

from certify.certificate import users_method
from cig_audit.audit.forecast import too_few_samples
from cig_audit.audit.prepared import TEXT_IGNORED, PreparedRun
from cig_audit.checks.fingerprint import OTHER_ANSWERS, Probe, answers_as_before, digest_differences, take_fingerprint
from cig_audit.pipeline.base import claims_of, voting_of
from cig_audit.pipeline.inputs import Inputs
from cig_audit.pipeline.models import Models
from cig_audit.pipeline.plain import PLAIN
from cig_audit.pipeline.voted import SMOOTHED
from cig_audit.settings.reading import validated
from cig_audit.settings.run import RetrieverSettings, Settings, locations
from cig_audit.settings.spec import with_student
from cig_core.credentials import published
from cig_core.errors import InputError
from cig_core.models.kernels import arithmetic_details
from cig_core.spec import ModelSpec
from cig_core.students import Card
from reports.records import MethodRecord, Provenance, Run, StudentRecord

_NO_FINGERPRINT = "The retriever answered none of the test pictures, so a change to it could not have been noticed."
_PACKAGES = ["cig-audit", "torch", "numpy", "scipy", "pillow", "open_clip_torch", "timm", "transformers", "diffusers"]
_MAY_VOTE = (
    "This service's results are random. If it already votes on noisy copies, as `cig-audit serve` does, this audit "
    "adds a second layer of noise, and its certificates are not about the service as deployed. Check such a server "
    "with `cig-audit verify RUN --server URL`."
)


def describe(run: PreparedRun) -> Provenance:
    """All but the fingerprint, which only a new run needs."""
    settings, spec, models, inputs = run.settings, run.context.spec, run.models, run.inputs
    model, smoothed_size, index = models.plain, models.smoothed.image_size, run.context.catalogue.index
    weights, methods = models.weights_digest(), run.pipeline.methods
    used = (*methods, *map(users_method, run.context.users_bounds))
    return Provenance(
        started=datetime.now(UTC).isoformat(timespec="seconds"),
        retriever=retriever_in_words(settings.retriever, model.uses_text, settings.retriever.denoiser),
        label=_commit(),
        guard=retriever_in_words(spec.guard, models.defended.uses_text, spec.guard.denoiser) if spec.guard else "",
        weights=_kind_of_weights(settings.retriever),
        hashes={"weights": weights, **inputs.source.hashes(), "queries": inputs.digest()},
        spec=spec.stored(),
        spec_digest=spec.digest(weights),
        pipelines=(PLAIN, SMOOTHED, run.pipeline.record) if run.pipeline.has_smoothed else (PLAIN, run.pipeline.record),
        deployed_by_default=settings.retriever.deployed is None,
        versions=_versions(),
        device=run.device,
        hardware=hardware(model.device) if settings.machine.ray in (None, "local") else "a Ray cluster",
        image_size=model.image_size,
        smoothed_image_size=None if smoothed_size == model.image_size else smoothed_size,
        pixels=models.copy_pixels,
        student=_of_student(models.student.card) if models.student else None,
        model_details=published(model.details() | arithmetic_details(model.device)),
        resize_not_covered=_why_not_covered(models),
        gallery_size=len(inputs.source.gallery),
        gallery_digest=inputs.source.digest(),
        planned=len(inputs.order),
        keeps_reference=inputs.task.keeps_reference,
        methods=tuple(method.name for method in methods),
        method_properties=tuple(MethodRecord(name=m.name, certifies=m.retriever.name, summary=m.summary) for m in used),
        users_bounds={each.name: each.digest for each in run.context.users_bounds},
        users_attacks={each.name: each.digest for each in run.context.attack_options.users_attacks},
        headline_method=run.context.default_method,
        serving_index=index.description if index else "",
        budgets=run.context.attack_options.l2_budgets,
        draws_noise=settings.draws_noise,
        surrogate_digest=models.surrogate.weights_digest() if models.surrogate else "",
        repeatable=run.findings.behaviour.repeatable,
        probe_texts=inputs.task.queries[inputs.order[0]].texts,
        notices=published([*inputs.task.notices, *run.findings.notices, *_notices(run)]),
    )


def with_fingerprint(run: PreparedRun, record: Provenance) -> Provenance:
    sigma, batch_size = run.context.spec.smoothing.sigma[0], run.models.defended_side().batches.size
    probe = Probe(record.probe_texts, sigma, batch_size, run.findings.behaviour.random, run.first_references)
    fingerprint = take_fingerprint(run.models, probe)
    notices = record.notices if fingerprint.answers else (*record.notices, _NO_FINGERPRINT)
    return record.model_copy(update={"fingerprint": fingerprint, "notices": notices})


def as_seen_from_here(folder: Path) -> str:
    """For the commands that a report suggests. It never tells where the current folder lies."""
    here = Path.cwd()
    return folder.relative_to(here).as_posix() if folder.is_relative_to(here) else folder.name


def _commit() -> str:
    """The one that is checked out in the current folder; empty without a repository, or without git."""
    with suppress(OSError, subprocess.SubprocessError):
        command = ["git", "rev-parse", "--verify", "--quiet", "HEAD"]
        return subprocess.run(command, capture_output=True, text=True, check=True, timeout=10).stdout.strip()
    return ""


def _kind_of_weights(settings: RetrieverSettings) -> Literal["named", "demo", "random", "user"]:
    if settings.is_users_own:
        return "user"
    if settings.pretrained == "random":
        return "random"
    return "demo" if settings.model == "demo" else "named"


def _of_student(card: Card) -> StudentRecord:
    return StudentRecord(
        architecture=card.architecture,
        training_pictures=len(card.pictures),
        summary=card.summary,
        ignores_picture=card.weighing.ignores_picture,
    )


def _why_not_covered(models: Models) -> str:
    if models.linear_resize is not None:
        return ""
    if models.defended.preprocessing is None:
        return "the retriever resizes by its own code, of which nothing is certified; --resize linear replaces that"
    return "the model's stock resize rounds, and can enlarge a change; --resize linear replaces it"


def _notices(run: PreparedRun) -> Iterator[str]:
    models, spec, certificates = run.models, run.context.spec, run.settings.certificates
    blank = sum(not "".join(run.inputs.task.queries[position].texts).strip() for position in run.inputs.order)
    may_read_text = models.plain.uses_text or run.settings.retriever.may_read_text
    if blank and may_read_text:
        yield f"The text is empty in {blank:,} of the queries."
    if blank < len(run.inputs.order) and not may_read_text:
        yield TEXT_IGNORED
    if models.linear_resize is not None and models.defended.preprocessing is None:
        yield "On the defended side, a linear resize of the central square replaces the retriever's own preprocess."
    if not models.defended.embeds and run.findings.behaviour.random:
        yield _MAY_VOTE
    if not run.pipeline.record.votes:
        return
    if certificates.certify:
        method = next(each for each in run.pipeline.methods if each.name == run.context.default_method)
        claims = claims_of(spec, certificates.alpha)
        yield from too_few_samples(claims, certificates.n, method, run.findings.dimension or 2)
    if hopeless := [str(k) for k in certificates.k if voting_of(spec).counted_depth(k) < 1]:
        yield f"At K = {', '.join(hopeless)}, planted items could take all of a copy's votes, so served proves nothing."


def retriever_in_words(settings: ModelSpec, uses_text: bool, denoiser: str | None = None) -> str:
    if settings.service:
        name, own = settings.service.in_words(), ""
    elif settings.retriever:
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
    return str(published(f"{name}, behind the denoiser {Path(denoiser).name}" if denoiser else name))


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


def content_differences(before: Provenance, now: Provenance, run: PreparedRun) -> list[str]:
    found = [f"the {name} changed" for name, value in before.hashes.items() if now.hashes.get(name) != value]
    found += _other_functions("bound", before.users_bounds, now.users_bounds)
    if (before.methods, before.headline_method) != (now.methods, now.headline_method):
        found.append(f"the methods were {', '.join(before.methods)}, led by {before.headline_method}")
    if before.device != now.device:
        found.append(f"the device was {before.device}, and is now {now.device}; they draw different noise")
    if differences := found or digest_differences(run.context.spec, run.models, before):
        return differences
    return [] if answers_as_before(run.context.spec, run.models, before, run.first_references) else [OTHER_ANSWERS]


def _other_functions(kind: str, before: dict[str, str], now: dict[str, str]) -> list[str]:
    changed = [name for name in before | now if before.get(name) != now.get(name)]
    return [f"the {kind} {name} was added, left out or changed" for name in changed]


def version_differences(before: Provenance, now: Provenance) -> list[str]:
    shared = [name for name in now.versions if name in before.versions and before.versions[name] != now.versions[name]]
    return [f"{name} was {before.versions[name]}, and is now {now.versions[name]}" for name in shared]


def resumed(asked: Settings, inputs: Inputs, earlier: Run) -> tuple[PreparedRun, Provenance]:
    """It keeps what a student or a time limit chose for it."""
    before = earlier.provenance

    def refuse_mixing(differences: list[str]) -> None:
        if differences:
            raise InputError(f"{asked.machine.out} holds another run: {'; '.join(differences)}. Choose another --out")

    refuse_mixing(asked.differences(validated(Settings, earlier.settings | before.asked_for)))
    chosen = before.asked_for.keys() - locations(Settings)
    settings = with_student(asked).changed(**{key: earlier.settings[key] for key in chosen})
    run = PreparedRun.open(settings, inputs)
    now = describe(run)
    found = content_differences(before, now, run)
    found += _other_functions("attack", before.users_attacks, now.users_attacks)
    if before.surrogate_digest != now.surrogate_digest:
        found.append("the model of --transfer-from changed")
    refuse_mixing(found + version_differences(before, now))
    return run, before.model_copy(update={"planned": now.planned, "untried": 0})
