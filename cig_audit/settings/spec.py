"""The spec: all that decides a pipeline's answers, but the gallery. A run stores it."""

from collections.abc import Iterable, Iterator, Mapping
from math import ceil
from pathlib import Path
from typing import Any, Literal, Self, TypeVar

from cig_audit.settings import options_of
from cig_audit.settings.reading import anchored, given, read_guard, refuse_others, validated
from cig_audit.settings.run import (
    SERVING_KEYS,
    USERS_FUNCTIONS,
    RetrieverSettings,
    Settings,
    SmoothingSettings,
    locations,
)
from cig_core.credentials import published
from cig_core.digests import digest
from cig_core.errors import InputError
from cig_core.indexes import is_on_this_machine
from cig_core.options import Options, role
from reports.records import Run

T = TypeVar("T")

PLACES = {key for key, field in RetrieverSettings.model_fields.items() if role(field).may_change} | {"deployed"}
_LEAST_DEPTH = 5
HARDENED_SAMPLES = 512  # m. A student's copies are cheap, and an honest request stops long before


class PipelineSpec(Options):
    retriever: RetrieverSettings  # the plain model, and the student and front of the defended side
    guard: RetrieverSettings | None = None  # the defended side's own model
    smoothing: SmoothingSettings
    background: str
    offset_seed: int | None = None  # a text offset depends on it
    early: bool = True  # a vote may stop before m
    copy_pixels: Literal["float", "clip", "8bit"] | None = None  # None: as the model that reads the copies asks

    @classmethod
    def of(cls, settings: Settings) -> Self:
        own, smoothing = settings.retriever, settings.certificates.model_dump(include={*SmoothingSettings.model_fields})
        guard = read_guard(own.guard, own) if own.guard else None
        if guard and guard.hardened:
            own = settings.changed(hardened=guard.hardened).retriever
        spec = cls(
            retriever=own,
            guard=guard,
            smoothing=SmoothingSettings.model_validate(smoothing),
            background=settings.data.background,
            offset_seed=settings.seed if "text" in settings.certificates.offset else None,
            copy_pixels=(guard or own).pixels,
        )
        spec._require_a_possible_proof()
        return spec

    def as_audited(self, stored: dict[str, Any]) -> Self:
        """With what no setting decides taken from a stored spec."""
        audited = type(self).model_validate(stored)
        return self.model_copy(update={"early": audited.early, "copy_pixels": audited.copy_pixels})

    def on(self, device: str) -> Self:
        def moved(settings: RetrieverSettings | None) -> RetrieverSettings | None:
            return settings and settings.model_validate(settings.model_dump(exclude_unset=True) | {"device": device})

        return self.model_copy(update={"retriever": moved(self.retriever), "guard": moved(self.guard)})

    def stored(self) -> dict[str, Any]:
        """Without the places of its files and services, for which the hash of the weights stands."""
        return self.model_dump(mode="json", exclude={"retriever": PLACES, "guard": PLACES})

    def digest(self, weights: str) -> str:
        return digest(self.stored(), weights)

    @property
    def guarded(self) -> bool:
        return bool(self.retriever.keep or self.guard)

    @property
    def defended_model(self) -> RetrieverSettings:
        return self.guard or self.retriever

    @property
    def depth(self) -> int:
        return depth_for(max(self.smoothing.k))

    def _require_a_possible_proof(self) -> None:
        smoothing, keep = self.smoothing, self.retriever.keep
        places = max(smoothing.k) - keep
        largest = f"the largest K, {places}" if not keep else f"the {places} places that --keep leaves"
        if self.guarded and self.defended_model.composer == "text":
            raise InputError("the text composer ignores the picture, so it makes no guard")
        if not any(smoothing.sigma):
            if smoothing.planted >= places:
                raise InputError(f"--planted {smoothing.planted} could take all of {largest}; raise --k")
        elif (smoothing.serve_votes or 0) > places:
            raise InputError(f"--serve-votes {smoothing.serve_votes} is more than {largest}")
        elif smoothing.planted >= (votes := smoothing.serve_votes or ceil(places / 2)):
            raise InputError(
                f"--planted {smoothing.planted} could take all {votes} of a copy's votes; raise --serve-votes and --k"
            )


def depth_for(k: int) -> int:
    """How many results each search asks for. An approximate index answers by it, so audit and server share it."""
    return max(_LEAST_DEPTH, k) + 1


def with_student(settings: Settings) -> Settings:
    """A student's σ and resize win over the file's, so that one audit.toml serves before and after hardening."""
    own = settings.retriever
    folder = (own.guard and read_guard(own.guard, own).hardened) or own.hardened
    if folder is None:
        return settings
    if own.hardened not in (None, folder):
        raise InputError("--guard names a student of its own; leave out --hardened")
    from cig_core.students import read_card

    card = read_card(folder)
    settings = settings.changed(hardened=folder, resize="linear", sigma=(card.sigma or 0.0,))
    if card.bounded or "serve_samples" in settings.certificates.model_fields_set:
        return settings
    return settings.changed(serve_samples=HARDENED_SAMPLES)


def choose(run: Run, flag: str, asked: T | None, present: Iterable[T]) -> T:
    """One of the run's values of a setting, as the run has it. A run with only one needs no flag."""
    values = list(dict.fromkeys(present))
    listed = ", ".join(map(str, values))
    if asked is None and len(values) > 1:
        raise InputError(f"{run.name} has several values of {flag} ({listed}); choose one with --{flag}")
    if asked is not None and asked not in values:
        raise InputError(f"{run.name} has no results for {flag} {asked}, only for {listed}")
    return values[0 if asked is None else values.index(asked)]


def settings_of(run: Run, moved: Mapping[str, Any], **changes: Any) -> Settings:
    """`moved` has the flags that say where its inputs lie now. Nothing may be loaded from the result; see `spec_of`."""
    refuse_others(moved, SERVING_KEYS, options_of(Settings))
    places = {key: run.local[key] for key in locations(Settings) if key in run.local and key != "service"}
    places |= dict.fromkeys(USERS_FUNCTIONS, ())  # they run only if they are named again
    return validated(Settings, {**run.settings, **places, **changes, **anchored(Settings, given(moved), Path())})


def spec_of(run: Run, moved: Mapping[str, Any], **changes: Any) -> tuple[Settings, PipelineSpec]:
    """What it takes to load the run's pipeline again, on the kind of device that it was audited on."""
    settings = settings_of(run, moved, **{"device": run.provenance.device, **changes})
    own, database = settings.retriever, settings.data.database
    for key, what in _what_it_would_run(own):
        if moved.get(key) is None:
            raise InputError(f"this run {what}; to use that again, name your own with --{key}")
    if database and not is_on_this_machine(database) and moved.get("index") is None:
        raise InputError(f"this run read the database {published(database)}; to read it again, name it with --index")
    if own.guard and moved.get("guard") is None and not own.guard.is_file():
        raise InputError(f"this run's guard was described by {own.guard.name}; name your copy with --guard")
    spec = PipelineSpec.of(settings).as_audited(run.provenance.spec)
    if spec.guard and moved.get("guard") is None:
        for _, what in _what_it_would_run(spec.guard):
            raise InputError(f"this run's guard {what}; to use that again, name your own file with --guard")
    return settings, spec


def _what_it_would_run(settings: RetrieverSettings) -> Iterator[tuple[str, str]]:
    if settings.retriever:
        yield "retriever", f"used the code {published(settings.retriever)}"
    if settings.denoiser and not settings.denoiser.startswith("diffusers:"):
        yield "denoiser", f"used the code {published(settings.denoiser)}"
    if settings.service:
        yield "service", "asked a remote [service]"
