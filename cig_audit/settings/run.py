"""The settings of a run, in the groups that its stages take. Each is both a flag and a key of audit.toml."""

import re
from collections.abc import Collection, Mapping
from math import log
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, NonNegativeFloat, PlainSerializer, model_validator

from cig_audit.settings import Grouped, options_of
from cig_core.credentials import published
from cig_core.data.pictures import WHITE, checked_background
from cig_core.errors import InputError
from cig_core.indexes import holds_password, is_database
from cig_core.options import Need, Options, Role, location, option, role
from cig_core.spec import ModelSpec

Positive = Annotated[float, Field(gt=0)]
Offset = Literal["none", "text", "query"]

_LARGEST_USUAL_SIGMA = 2.0
_WEAKEST = 3
_QUICK_SAMPLES = 256
_DURATION_PART = re.compile(r"\s*(\d+(?:\.\d+)?)\s*(h|hours?|m|mins?|minutes?|s|secs?|seconds?)(?![a-z])\s*", re.I)
_DURATION = re.compile(f"(?:{_DURATION_PART.pattern})+", re.I)
_SECONDS_IN = {"h": 3600, "m": 60, "s": 1}


def _plain_if_one(paths: tuple[Any, ...]) -> list[str] | str | None:
    """Readers of results.json know these keys as one path or null."""
    if len(paths) > 1:
        return [str(path) for path in paths]
    return str(paths[0]) if paths else None


_SORTED = AfterValidator(lambda values: tuple(sorted(set(values))))
_PLAIN_IF_ONE = PlainSerializer(_plain_if_one, when_used="json")

_DEFENDED = Need("a defended retriever", lambda given: given["draws_noise"])
_NOISE = Need("noise, and an mlp student adds none", lambda given: max(given["sigma"]) > 0)
_NOISY_COPIES = Need(_NOISE.words, lambda given: _NOISE.is_met(given) and _DEFENDED.is_met(given))
_SAMPLING = Need(_NOISE.words, lambda given: _NOISE.is_met(given) and given["certify"])
_OFFSET = Need("--offset text or query", lambda given: set(given["offset"]) != {"none"})
_DATASET = Need("--dataset", lambda given: given.get("dataset"))
_RAY = Need("--ray", lambda given: given["ray"])
_ATTACK = Need("an attack", lambda given: given["attack"] != "none")
_NOISY_ATTACK = Need(_NOISE.words, lambda given: _ATTACK.is_met(given) and _NOISY_COPIES.is_met(given))


def _threats(given: Mapping[str, Any]) -> set[str]:
    """A guarded retriever has two inputs, and only an upload reaches both."""
    named = set() if given["attack"] == "none" else set(given["threat"])
    return named | {"upload"} if "pixels" in named and (given["keep"] or given["guard"]) else named


def _threat(*names: str) -> Need:
    return Need(f"--threat {' or '.join(names)}", lambda given: _threats(given) & set(names))


class RetrieverSettings(ModelSpec):
    """The model, and what stands in front of it in the defended retriever."""

    deployed: Literal["plain", "smoothed", "served"] | None = option(
        None,
        "Which retriever your users reach. Default: plain, or with a student or a guard served, which `serve` runs.",
        heading="The defended retriever",
    )
    denoiser: str | None = location(
        None, "Runs on noisy images: file.py:factory, or diffusers:FOLDER_OR_ID.", needs=_DEFENDED
    )
    hardened: Path | None = location(
        None, "A student from `cig-audit harden`. It brings its own σ, and --resize linear."
    )
    resize: Literal["stock", "linear"] = option(
        "stock",
        "How the defended retriever resizes. Only linear gives radii in the upload's own pixels.",
        needs=_DEFENDED,
    )
    keep: int = option(0, "Keep this many of your retriever's first results as they are.", ge=0)
    guard: Path | None = location(None, "A TOML file with a model and a student that guard your retriever's results.")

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
        if self.hardened and self.denoiser:
            raise ValueError("a student reads noisy pictures as they are; leave out --denoiser")
        return self

    @model_validator(mode="after")
    def _service_stands_alone(self) -> Self:
        if self.service is None:
            return self
        for key in ("retriever", "model", "pretrained", "composer", "image_size", "precision", "hardened"):
            if getattr(self, key) != type(self).model_fields[key].default and not (key == "hardened" and self.guard):
                raise ValueError(
                    f"a [service] is the whole retriever, so leave out {key.replace('_', '-')}. To check a running "
                    "`cig-audit serve`, use `cig-audit verify RUN --server URL`"
                )
        return self


class GallerySettings(Options):
    gallery: Path | None = location(None, "A folder of images.", heading="Data")
    background: Annotated[str, AfterValidator(checked_background)] = option(
        WHITE, "What transparent pictures are put on: a colour, or none to drop the alpha channel."
    )
    keep_reference: bool = option(False, "Let a reference that is in the gallery take part in its own ranking.")

    index: Annotated[tuple[Path | str, ...], _PLAIN_IF_ONE] = location(
        (),
        "Your gallery vectors: .parquet, .npy, .safetensors or FAISS files, clip-retrieval's folder, or "
        "postgresql://user@host/db.",
        heading="Your index",
    )
    ids: Annotated[tuple[Path, ...], _PLAIN_IF_ONE] = location(
        (), "The id of each row of the index: one a line, or JSON, .npy or parquet."
    )
    index_parameter: Annotated[tuple[str, ...], _SORTED] = option(
        (), "A search setting as your service has it, such as nprobe=16 or hnsw.ef_search=100."
    )
    index_table: str | None = option(None, "The database's table. Default: the only one with vectors.", may_change=True)
    index_id_column: str | None = option(
        None, "The column of ids, there or in parquet. Default: id, or the primary key.", may_change=True
    )
    index_vector_column: str | None = option(None, "The column of vectors. Default: the only one.", may_change=True)
    index_distance: Literal["cosine", "inner-product", "l2"] | None = option(
        None, "What the database ranks by. Default: what its index is built for, or else cosine."
    )

    @model_validator(mode="after")
    def _consistent_index(self) -> Self:
        if self.database and holds_password(self.database):
            raise ValueError("--index is stored with the run, so give its password in PGPASSWORD or ~/.pgpass")
        if self.database and (len(self.index) > 1 or self.ids):
            raise ValueError("a database holds the whole gallery and its ids; give one --index, and no --ids")
        if (self.index_table or self.index_distance) and not self.database:
            raise ValueError("--index-table and --index-distance need --index postgresql://…")
        if (self.index_parameter or self.index_id_column or self.index_vector_column) and not self.index:
            raise ValueError("each of --index-parameter, --index-id-column and --index-vector-column needs --index")
        if len(self.search_parameters) < len(self.index_parameter) or not all(self.search_parameters.values()):
            raise ValueError("each --index-parameter is NAME=VALUE, with a name of its own")
        return self

    @property
    def database(self) -> str | None:
        return next((str(each) for each in self.index if is_database(each)), None)

    @property
    def search_parameters(self) -> dict[str, str]:
        pairs = (each.partition("=") for each in self.index_parameter)
        return {name.strip(): value.strip() for name, _, value in pairs}


class DataSettings(GallerySettings):
    """The gallery, and the queries that the retriever is judged on."""

    queries: Path | None = location(
        None, "A folder of photos, or a file: CSV, TSV, JSON, JSON Lines or xlsx.", heading="Data"
    )
    encoding: str | None = option(None, "The queries file's text encoding, if it is not UTF-8.", may_change=True)
    dataset: Literal["cirr", "circo", "fashioniq", "genecis"] | None = option(
        None, "A benchmark, in place of --gallery and --queries.", heading="Benchmarks"
    )
    data_root: Path | None = location(None, "The benchmark's folder.")
    split: str = option("val", "The benchmark's split.", needs=_DATASET)
    category: tuple[str, ...] = option((), "Only these FashionIQ categories or GeneCIS tasks.")
    subset: int | None = option(None, "Only this many queries, drawn by the seed.", gt=0, heading="Data")
    skip_missing: bool = option(
        False,
        "Leave out a benchmark's missing images, and the queries that need them.",
        needs=_DATASET,
        heading="Benchmarks",
    )
    seed: int = option(0, "Seeds the noise and the order of the queries.", ge=0, heading="Machine")

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if self.dataset:
            if not self.data_root:
                raise ValueError("--dataset needs --data-root")
            if self.gallery or self.queries or self.index or self.ids or self.keep_reference:
                raise ValueError(
                    "--dataset brings its own gallery, queries and rule for the reference; leave those out"
                )
        elif self.data_root or self.category or self.skip_missing:
            raise ValueError("--data-root, --category and --skip-missing need --dataset")
        return self

    def require_queries(self) -> None:
        if not self.dataset and not (self.queries and (self.gallery or self.index or self.ids)):
            raise InputError("give --gallery and --queries, or --dataset and --data-root")


class SmoothingSettings(Options):
    """Those of the certificates' settings that decide what the defended retriever answers."""

    sigma: Annotated[tuple[NonNegativeFloat, ...], _SORTED] = option(  # an mlp student brings 0
        (0.25,), "The noise's size on the [0, 1] scale.", min_length=1, needs=_NOISE, heading="Certificates"
    )
    k: Annotated[tuple[Annotated[int, Field(ge=1)], ...], _SORTED] = option((1, 5), "The K of top K.", min_length=1)
    offset: Annotated[tuple[Offset, ...], _SORTED] = option(
        ("none",), "Noise optimisation. query is conditional.", min_length=1, heading="Offsets"
    )
    offset_rate: float = option(0.1, "The offset's step size, η.", gt=0, needs=_OFFSET)
    offset_steps: int = option(200, "The offset's steps.", ge=1, needs=_OFFSET)
    offset_cap: float | None = option(None, "The offset's largest ℓ2 norm.", gt=0, needs=_OFFSET)

    serve_samples: int = option(
        32,
        "m: the most noisy copies that vote on a request. With a student: 512.",
        ge=1,
        needs=_NOISY_COPIES,
        heading="The defended retriever",
    )
    serve_votes: int | None = option(
        None, "j: the items that each copy votes for, at most K. Default: K/2, rounded up.", ge=1, needs=_NOISY_COPIES
    )
    beta: float = option(0.001, "The chance that a request loses a certified target.", gt=0, lt=1, needs=_NOISY_COPIES)
    planted: int = option(0, "Also allow for this many gallery items of the attacker's.", ge=0)


class CertificateSettings(SmoothingSettings):
    certify: bool = option(True, "--no-certify runs the attacks alone, and certifies nothing.", heading="Certificates")
    n: int = option(10_000, "Noisy samples for each query, σ and offset.", ge=1, needs=_SAMPLING)
    alpha: float = option(0.001, "The chance that one certificate is wrong.", gt=0, lt=1, needs=_SAMPLING)
    stop_at_radius: float | None = option(
        None, "Decide only this radius, and stop sampling early.", gt=0, needs=_SAMPLING
    )
    stop_method: str | None = option(
        None, "The method that decides it. Default: quantile, or the served retriever's own."
    )
    bound: tuple[str, ...] = location(
        (), "A bound of your own, as file.py:name, to compare with ours and to attack.", needs=_SAMPLING
    )
    allow_large_sigma: bool = option(
        False, f"Accept a σ above {_LARGEST_USUAL_SIGMA:g}.", may_change=True, needs=_NOISE
    )
    serve_requests: int | None = option(
        None,
        "Real requests that measure each query's clean recall. Default: 1 to 8, by n.",
        ge=1,
        needs=_NOISY_COPIES,
        heading="The defended retriever",
    )

    @model_validator(mode="after")
    def _worth_running(self) -> Self:
        if (sigma := max(self.sigma)) > _LARGEST_USUAL_SIGMA and not self.allow_large_sigma:
            raise ValueError(
                f"σ = {sigma:g} looks like the 0–255 scale, but pixels here lie in [0, 1]: did you mean "
                f"{sigma / 255:.3g}? If not, add --allow-large-sigma"
            )
        if self.certify and self.alpha ** (1 / self.n) <= 0.5:
            raise ValueError(
                f"n = {self.n} is too small to certify anything at α = {self.alpha:g}. It takes "
                f"{int(log(self.alpha, 0.5)) + 1} at the very least; use 100 or more"
            )
        if self.stop_method and not self.stop_at_radius:
            raise ValueError("--stop-method needs --stop-at-radius")
        if self.bound and self.stop_at_radius:
            raise ValueError("--stop-at-radius decides by one method and compares none, so it takes no --bound")
        if self.planted and "text" in self.offset:
            raise ValueError("a planted item could change a text offset, so --planted cannot go with --offset text")
        return self


class AttackSettings(Options):
    attack: Literal["none", "pgd", "minimal"] = option(
        "pgd", "Fixed budgets, or a search for the smallest.", heading="Attacks"
    )
    threat: Annotated[tuple[str, ...], _SORTED] = option(
        ("pixels",),
        "What the attacker controls: pixels, upload, everyday, text or gallery.",
        min_length=1,
        needs=_ATTACK,
    )
    attack_retriever: Annotated[tuple[Literal["plain", "smoothed", "served"], ...], _SORTED] = option(
        (), "Attack only these. Default: all that are certified or deployed.", needs=_ATTACK
    )
    attack_radius: Annotated[tuple[Positive, ...], _SORTED] = option(
        (), "ℓ2 budgets. Default: σ/4 to 8σ, doubling; with no noise, ½ to 16 steps.", needs=_threat("pixels")
    )
    attack_linf: Annotated[tuple[Positive, ...], _SORTED] = option(
        (1.0, 2.0, 4.0, 8.0), "ℓ∞ budgets, in steps of 1/255.", needs=_threat("pixels")
    )
    attack_upload_steps: int = option(
        16,
        "upload, gallery: the most 8-bit steps by which a value of the file may move.",
        ge=1,
        le=255,
        needs=_threat("upload", "gallery"),
    )
    attack_edits: int = option(2, "text: the most edits.", ge=1, needs=_threat("text"))
    attack_planted: int | None = option(
        None,
        "gallery: the most pictures planted for one query. Default: --planted, or else K.",
        ge=1,
        needs=_threat("gallery"),
    )
    attack_steps: int = option(
        20, "Gradient steps for each budget.", ge=1, needs=_threat("pixels", "upload", "gallery")
    )
    attack_draws: int = option(
        8, "Noise draws behind each gradient of the smoothed retriever.", ge=1, needs=_NOISY_ATTACK
    )
    attack_samples: int | None = option(
        None,
        "The most fresh samples that confirm one win. Default: n, and at most 256 for pgd.",
        ge=32,
        needs=_NOISY_ATTACK,
    )
    attack_queries: int | None = option(None, "Attack a sample of this many, drawn by the seed.", ge=1, needs=_ATTACK)
    attack_weakest: int | None = option(
        None, "Also attack this many of the least certified queries. Default: 3.", ge=0, needs=_ATTACK
    )
    promote: str | None = option(
        None, "Also try to push this gallery item into the top K.", needs=_threat("pixels", "upload")
    )
    ranks_only: bool = option(
        False, "Also attack as an outsider who sees only the ranked ids.", needs=_threat("pixels", "upload")
    )
    transfer_from: str | None = location(
        None,
        "Also attack with the gradients of this local model, as --model names one, or file.py:factory.",
        needs=_threat("pixels", "upload"),
    )
    attack_with: tuple[str, ...] = location(
        (), "Also attack with a function of your own, as file.py:name.", needs=_threat("pixels")
    )
    attack_requests: int = option(1000, "The most requests that one black-box attack may send.", ge=1, needs=_ATTACK)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        for key in ("promote", "ranks_only", "transfer_from", "attack_with"):
            if self.attack == "none" and getattr(self, key):
                raise ValueError(f"--{key.replace('_', '-')} is an attack; leave out --attack none")
        return self

    def samples(self, n: int) -> int:
        """The most that confirm one win, in a run whose certificates have n."""
        return self.attack_samples or (n if self.attack == "minimal" else min(n, _QUICK_SAMPLES))


class BatchSettings(Options):
    batch_size: int | None = option(
        None, "Images at a time. Default: by image size and device.", may_change=True, gt=0, heading="Machine"
    )
    cache: bool = option(True, "Keep gallery embeddings between runs.", may_change=True)


class MachineSettings(BatchSettings):
    """Where the work is done, and where its results go."""

    out: Path | None = option(
        None, "The run's folder. The same command resumes it.", may_change=True, heading="Machine"
    )
    export: bool = option(False, "Also write every figure and table to the run's exports folder.", may_change=True)
    label: str | None = option(
        None, "Names the run in a report's trend. Default: the git commit.", may_change=True, max_length=200
    )
    ray: str | None = option(None, "Spread queries over Ray: local, or a cluster's address.", may_change=True)
    ray_workers: int | None = option(
        None, "Ray actors. Default: one for each GPU, or else each CPU.", may_change=True, gt=0, needs=_RAY
    )
    ray_file: tuple[Path, ...] = option(
        (), "Further files or folders that a plug-in needs on the workers.", may_change=True, needs=_RAY
    )
    dry_run: bool = option(False, "Only check the inputs, and estimate the duration and the recall.", may_change=True)
    time_limit: str | None = option(
        None, "Such as 90s, 10m or 1h30m. What is not done by then is left out.", may_change=True
    )

    @model_validator(mode="after")
    def _readable_limit(self) -> Self:
        if self.time_limit is not None and not (_DURATION.fullmatch(self.time_limit) and self.seconds_allowed):
            raise ValueError(f'--time-limit "{self.time_limit}" should be a duration such as 90s, 10m or 1h30m')
        return self

    @property
    def seconds_allowed(self) -> float | None:
        if self.time_limit is None:
            return None
        parts = _DURATION_PART.findall(self.time_limit)
        return sum(float(number) * _SECONDS_IN[unit[0].lower()] for number, unit in parts)


class Settings(Grouped):
    retriever: RetrieverSettings
    data: DataSettings
    certificates: CertificateSettings
    attacks: AttackSettings
    machine: MachineSettings

    @model_validator(mode="after")
    def _does_something(self) -> Self:
        if not self.certificates.certify and self.attacks.attack == "none":
            raise ValueError("--no-certify with --attack none leaves nothing to do")
        return self

    @model_validator(mode="after")
    def _possible_student(self) -> Self:
        if min(self.certificates.sigma) == 0:
            if not self.retriever.hardened:
                raise ValueError("sigma should be greater than 0")
            if self.certificates.offset != ("none",) or self.retriever.deployed == "smoothed":
                raise ValueError("an mlp student adds no noise, so it takes no --offset and no --deployed smoothed")
        return self

    @model_validator(mode="after")
    def _possible_guard(self) -> Self:
        own, least_k = self.retriever, min(self.certificates.k)
        if own.keep >= least_k:
            raise ValueError(f"--keep {own.keep} leaves no place to guard at K = {least_k}; give a larger --k")
        if self.guarded and (self.certificates.offset != ("none",) or own.deployed == "smoothed"):
            raise ValueError("--keep and --guard take no --offset and no --deployed smoothed")
        if self.guarded and own.composer == "cig-frozen":
            raise ValueError("a guard runs your retriever as it is; use --composer cig")
        return self

    @property
    def guarded(self) -> bool:
        return bool(self.retriever.keep or self.retriever.guard)

    @property
    def serves(self) -> bool:
        """Whether the run is about the retriever that `serve` runs."""
        return self.retriever.deployed == "served" or self.retriever.hardened is not None or self.guarded

    @property
    def deployed(self) -> Literal["plain", "smoothed", "served"]:
        """The retriever that the run is judged by. It is stored, and no reader of a run works it out again."""
        return self.retriever.deployed or ("served" if self.serves else "plain")

    @property
    def threats(self) -> set[str]:
        return _threats(dict(self.retriever) | dict(self.attacks))

    @property
    def seed(self) -> int:
        return self.data.seed

    @property
    def draws_noise(self) -> bool:
        """A smoothed retriever that is not certified, deployed or named as a victim is left out of the run."""
        in_use = self.deployed != "plain" or self.serves
        return self.certificates.certify or in_use or bool(set(self.attacks.attack_retriever) - {"plain"})

    @property
    def weakest(self) -> int:
        """How many queries are attacked for their small certificates, apart from the random sample."""
        attacks = self.attacks
        if attacks.attack == "none" or attacks.attack_queries is None or not self.certificates.certify:
            return 0
        return _WEAKEST if attacks.attack_weakest is None else attacks.attack_weakest

    def stored(self) -> dict[str, Any]:
        """As the run store and results.json hold them: flat, and with no absolute path and no credential."""
        return published_settings(self.model_dump(mode="json") | {"deployed": self.deployed})

    def differences(self, earlier: "Settings", also: Collection[str] = ()) -> list[str]:
        """What makes these the settings of another run. `also` has keys that count though they may change."""
        before, now = earlier.stored(), self.stored()
        if self.retriever.hardened and earlier.retriever.hardened:  # the student's hash stands for what it brings
            now |= {"sigma": before["sigma"], "resize": before["resize"]}
        return [
            f"{key} was {before[key]}, and is now {now[key]}"
            for key, field in options_of(Settings).items()
            if (key in also or not role(field).may_change) and before[key] != now[key]
        ]


def applied(stored: Mapping[str, Any], draws_noise: bool) -> dict[str, dict[str, Any]]:
    """By group, the stored settings that had a part in a run's results."""
    facts = {**stored, "draws_noise": draws_noise}

    def had_a_part(key: str, declared: Role) -> bool:
        decides = declared.is_location or not declared.may_change
        return decides and declared.needs.is_met(facts) and stored[key] not in (None, [], "")

    return {
        name: {key: stored[key] for key, field in group.model_fields.items() if had_a_part(key, role(field))}
        for name, group in Settings.groups().items()
    }


def locations(*kinds: type[Options]) -> list[str]:
    """The keys that say where an input lies."""
    return [key for key, field in options_of(*kinds).items() if role(field).is_location]


def published_settings(values: dict[str, Any]) -> dict[str, Any]:
    may_hold_paths = {*locations(Settings), "out", "ray", "ray_file", "promote"}
    return values | published({key: values[key] for key in values.keys() & may_hold_paths})


SEARCH_KEYS = tuple(options_of(ModelSpec, GallerySettings, BatchSettings))  # what one plain search takes
STUDENT_KEYS = ("hardened", "guard", "keep", "serve_samples", "serve_votes", "beta")  # what `evaluate` takes of one
EVALUATION_KEYS = (*options_of(ModelSpec, DataSettings, BatchSettings), "k", *STUDENT_KEYS)
USERS_FUNCTIONS = ("bound", "attack_with")
# What may be said again about a stored run.
MOVABLE_KEYS = (*(key for key in locations(Settings) if key not in USERS_FUNCTIONS), "batch_size")
VERIFY_KEYS = (*MOVABLE_KEYS, "bound")
SERVING_KEYS = (*MOVABLE_KEYS, "index_table", "index_id_column", "index_vector_column", "device", "cache")
