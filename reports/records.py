"""The results of a run, as they are stored. A field added later needs a default, or a step in the store's upgrade."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

FORMAT_VERSION = 2
EVIDENCE_FILE = r"attacked/[\w-]+\.(npy|png|jpg|webp)"  # so that a store from elsewhere cannot name another path
LOCAL_SETTINGS = "local.toml"  # in a run's folder, and not for publishing: its settings, with this machine's paths
GALLERY_IDS = "gallery ids"  # the blob that holds them
PLANTED = "(planted)"  # stands for the attacker's picture in a list of results

RetrieverName = Literal["plain", "smoothed", "served"]  # what each is in a run, its PipelineRecord says
Work = Literal["plain attacks", "certificates", "other attacks"]
Outcome = Literal["broken", "held", "already", "no-gradient", "not-run"]


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class QueryRecord(Record):
    id: str
    position: int  # in the queries file, from 0
    reference: str
    text: str
    targets: tuple[str, ...]  # none: the results are of stability, not recall
    scopes: tuple[str, ...]
    group: str = ""
    attacked: bool = False  # whether it is among the queries chosen for attacks
    pending: tuple[Work, ...] = ()  # what --time-limit left no time for
    error: str | None = None
    notice: str = ""
    explanation: dict[str, str] = {}  # named texts that the retriever made of the reference, such as CIReVL's caption
    reference_digest: str = ""  # of the reference's file; empty if that is not known
    excluded: tuple[str, ...] = ()
    candidates: dict[str, int] = {}  # by scope: how many items it ranks, targets included
    trained_on: bool = False  # the student was trained or tuned on its reference
    samples: int = 0  # drawn for bounds
    sampling_seconds: float = 0.0
    seconds: float = 0.0


class Agreement(Record):
    """How often the mean of m samples agrees with the audited ranking, over `trials` disjoint groups."""

    m: int
    k: int
    trials: int
    same_top: int  # the same K items
    same_verdict: int  # the target is in the top K in both, or in neither


class ServedAnswers(Record):
    """Real requests for the clean image, each with fresh noise, to the served retriever for one K."""

    k: int
    requests: int
    hits: int  # those that returned the target
    top: tuple[str, ...]  # the first one's results
    copies: float | None = None  # the noisy copies that a request drew, on average; None where none are drawn
    put_back: float | None = None  # guarded: the results that the deployed retriever's own K lacked, on average


class RankingRecord(Record):
    """What a retriever returns for the clean image."""

    query: str
    scope: str
    retriever: RetrieverName
    sigma: float | None = None
    offset: str | None = None
    conditional: bool = False
    target: str  # for the smoothed retriever, the pilot's pick
    rank: int | None  # from 1, with ties against the target; None where a service's list ended first
    top: tuple[str, ...]
    offset_norm: float | None = None
    agreement: tuple[Agreement, ...] = ()
    index_agrees: dict[int, bool] = {}  # by K: an approximate index returned the exact top K
    served: tuple[ServedAnswers, ...] = ()  # on the smoothed retriever's record
    text_only_rank: int | None = None  # on the plain one's: the target's place if the picture is ignored

    def served_at(self, k: int) -> ServedAnswers | None:
        return next((answers for answers in self.served if answers.k == k), None)


class CaseRecord(Record):
    """What a certificate or an estimate is about."""

    query: str
    scope: str
    sigma: float  # 0, as n is, where nothing is sampled
    k: int
    method: str
    offset: str
    n: int


class CertificateRecord(CaseRecord):
    status: Literal["certified", "abstain", "miss"]
    radius: float
    conditional: bool
    target: str
    alpha: float | None  # spent on this row; None where nothing is sampled
    margin: float | None  # None where it is infinite
    margin_lower: float | None
    upload_steps: float | None = None  # the radius in 8-bit steps of the upload; None where the resize is not covered


class EstimateRecord(CaseRecord):
    """What a margin method would give at an n that was not drawn. It enters no certificate, count or gate.

    `_low` and `_high` are the ends of a 95% interval, from the sampling error of the margin.
    """

    drawn: int  # the samples behind it
    projected: Literal[True] = True
    radius: float
    radius_low: float
    radius_high: float
    margin: float | None  # None where it is infinite
    margin_low: float | None
    margin_high: float | None
    needed_n: int | None  # the least n that would certify the query. None: no n would
    needed_n_low: int | None
    needed_n_high: int | None


class AttackRecord(Record):
    """One attack on one query. Each threat gives one row for every retriever, K, σ and offset, and for every:

    threat    norm     goal                          variant
    pixels    l2, linf evict, promote, live-offset
    upload    steps    evict, promote                png, jpeg (it must still win as a JPEG of quality 75)
    everyday  none     evict                         each kind of change, such as jpeg or typos; by `strength`
    text      edits    evict
    gallery   planted  evict, hub

    A user's attack gives `pixels` rows with its name as `variant`, and a win inside a user's bound one more row.
    `pixels` and `upload` give further rows for each black box that was asked for; see `access`. A query withstood a
    threat only if it withstood all its rows. Rows with `weakest` are no part of the random sample, so no share
    may count them. `pixels` has rows for the served retriever only where that is the one deployed or hardened.
    """

    query: str
    scope: str
    retriever: RetrieverName  # smoothed: the mean, or a ranking service's majority
    # evict: leave no target in the top K. promote: bring --promote into it. hub: bring in the run's one planted picture
    goal: Literal["evict", "promote", "live-offset", "hub"] = "evict"
    norm: Literal["l2", "linf", "steps", "edits", "planted", "none"] = "l2"  # the unit of budgets and `breaking_size`
    k: int
    sigma: float | None = None  # None for the plain retriever
    offset: str | None = None
    conditional: bool = False
    outcome: Outcome  # "already": the clean query meets the attacker's goal
    breaking_radius: float | None = None  # the ℓ2 norm of the smallest change that won, at this retriever's input
    breaking_linf: float | None = None
    largest_budget: float = 0.0  # in `norm`
    bad_gradient: bool = False  # some gradient was zero or NaN, so no budget counts as withstood
    note: str = ""  # why it did not run, or how its gradient was approximated
    vote_breaking_radius: float | None = None
    contradicts: tuple[str, ...] = ()  # methods of ours
    contradicts_bound: str | None = None  # a bound of the user's, which says nothing against the run
    unconfirmed: bool = False  # it seemed to win inside a certified radius, but the samples could not confirm it
    top_after: tuple[str, ...] = ()  # from the very samples that judged the win. A planted picture is PLANTED here
    survives_8bit: bool | None = None
    survives_jpeg: bool | None = None
    picture: str | None = None  # a thumbnail of the attacked or planted picture, among the run's blobs
    file: str | None = None  # the evidence: a blob, and a file in the run's folder, whose name matches EVIDENCE_FILE

    threat: str = "pixels"
    variant: str = ""
    # What the attacker used. white-box: the retriever itself, and its gradients if it has any. ranks: only the ids
    # that it returns. transfer: the gradients of another model, --transfer-from. none: there is no attacker.
    access: Literal["white-box", "ranks", "transfer", "none"] = "white-box"
    weakest: bool = False  # the query was attacked for its small certificate; its QueryRecord.attacked is False
    steps: int | None = None  # upload: the fewest 8-bit steps that won. everyday: the most that any value moved
    strength: float | None = None  # everyday, in the variant's unit, which `description` words
    description: str = ""  # everyday and text: the change in words, such as "JPEG at quality 75"
    change_radius: float | None = None  # everyday: the change's ℓ2 norm at this retriever's input, won or not
    text: str | None = None  # the winning text
    edits: int | None = None  # how many edits lead to it
    planted: int | None = None  # gallery: the fewest planted pictures that won. Each is a copy of `file`
    held_out: bool | None = None  # hub: the picture was made without this query. Its reach is the share "broken"
    level: float | None = None  # smoothed and served: the chance that this win, confirmed on fresh noise, is luck
    share_lost: float | None = None  # served: the share of real requests that the win lost, or else the last try
    likely_size: float | None = None  # in `norm`: the smallest change that seemed to win, but was not confirmed
    judged_on: int | None = None  # the fresh samples (smoothed) or real requests (served) behind that verdict
    requests: int | None = None  # black boxes: the requests that the attacker sent to the retriever
    masked_gradients: bool = False  # an attack without this retriever's gradients beat the one with them

    @property
    def breaking_size(self) -> float | None:
        """The smallest change that won, in `norm`: 0 for "already", and None if nothing won."""
        if self.outcome != "broken":
            return 0.0 if self.outcome == "already" else None
        sizes = {
            "l2": self.breaking_radius,
            "linf": self.breaking_linf,
            "steps": self.steps,
            "edits": self.edits,
            "planted": self.planted,
            "none": 0.0,
        }
        return sizes[self.norm]


class QueryResult(Record):
    query: QueryRecord
    rankings: tuple[RankingRecord, ...] = ()
    certificates: tuple[CertificateRecord, ...] = ()
    estimates: tuple[EstimateRecord, ...] = ()
    attacks: tuple[AttackRecord, ...] = ()


class MethodRecord(Record):
    """A way to certify, as the run that used it described it."""

    name: str
    certifies: Literal["mean", "majority", "served"]  # which smoothed retriever
    summary: str  # one sentence for a reader


class PipelineRecord(Record):
    """One of a run's retrievers. Readers ask these properties, so a new kind needs no change in them."""

    name: RetrieverName
    kind: str  # as registered: plain, mean, voted, bounded, guarded
    words: str  # for a reader, such as "the vote among noisy copies"
    sampled: bool = False  # its certificates rest on samples, so σ, n and α apply
    votes: bool = False  # each request takes a vote, so m, j and β apply
    takes_requests: bool = False  # `serve` runs it, and RankingRecord.served has its clean results
    keeps: int | None = None  # a guard: how many of the plain retriever's first results it keeps

    @property
    def defended(self) -> bool:
        """Whether some method can certify it. Otherwise it is the user's retriever as it is."""
        return self.sampled or self.takes_requests


class StudentRecord(Record):
    """The small network that replaces the image tower on the smoothed side of a hardened run."""

    architecture: str
    training_pictures: int
    summary: str  # how well it matched its teacher on pictures held out of training
    ignores_picture: bool = False  # its weighing leaves only the text and the mean, so it is no defence


class Fingerprint(Record):
    """A retriever's answers for fixed pictures. They reveal changes that no hash can."""

    batch_size: int
    random: bool
    answers: dict[str, list[list[float]]]  # by picture: one short point or, for a random retriever, a sample of them


class Provenance(Record):
    started: str
    retriever: str  # in words
    guard: str = ""  # in words, where the defended side has a model of its own
    weights: Literal["named", "demo", "random", "user"]
    hashes: dict[str, str]
    files: dict[str, str] | None = None  # by flag, a digest of the local models and code that it named; None if unknown
    versions: dict[str, str]
    device: str
    hardware: str
    image_size: int
    pixels: str
    gallery_size: int
    planned: int  # queries
    keeps_reference: bool
    methods: tuple[str, ...]
    budgets: tuple[float, ...]  # the attacks' ℓ2 grid
    repeatable: bool = True  # the seed fixes the retriever's results
    probe_texts: tuple[str, ...] = ()
    fingerprint: Fingerprint = Fingerprint(batch_size=1, random=False, answers={})
    notices: tuple[str, ...] = ()
    method_properties: tuple[MethodRecord, ...]
    headline_method: str  # fixed before sampling. --stop-method wins over it
    smoothed_image_size: int | None = None  # where the smoothed side's input is not of `image_size`
    resize_not_covered: str = ""  # why radii are not given in the upload's pixels
    student: StudentRecord | None = None
    model_details: dict[str, str] = {}  # what the loader settled on: mean, std, resize, pooling and the like
    serving_index: str = ""  # in words, with its search settings, where `served` was ranked by the user's own index
    gallery_digest: str = ""  # of its ids and pictures alone: hashes["gallery"] changes with an index's vectors too
    draws_noise: bool = True  # False: only the plain retriever was attacked, and nothing was certified
    surrogate_digest: str = ""  # of the weights of --transfer-from
    flags: tuple[str, ...] | None = None  # the settings that the command line gave, rather than a file
    given_up: tuple[str, ...] = ()  # what --time-limit cut, in sentences
    asked_for: dict[str, Any] = {}  # the settings that it or a student changed, as they were given
    untried: int = 0  # queries that were asked for, but that --time-limit left no time for. They are not `planned`
    pipelines: tuple[PipelineRecord, ...]
    deployed_by_default: bool = False  # --deployed was not given, so users may still reach the plain retriever too
    spec: dict[str, Any] = {}  # all that decides the answers, but the gallery and the weights
    spec_digest: str = ""  # of that and the weights
    pages_digest: str = ""  # of the code and templates that wrote its report and exports
    # What stands for the target of a query that names none: the plain retriever's first result, or each one's own.
    unlabelled_target: Literal["plain", "own"] = "plain"
    # The digests of --bound and --attack-with, by name. Those bounds are not among `methods`, so that nothing leads
    # with one, serves it or judges by it unless it is named.
    users_bounds: dict[str, str] = {}
    users_attacks: dict[str, str] = {}
    label: str = ""  # --label, or else the whole hash of the commit that was checked out; empty if there is neither
    folder: str = ""  # the run's own, from the folder in which its command was given; or else just its name

    @property
    def methods_and_bounds(self) -> tuple[str, ...]:
        return (*self.methods, *self.users_bounds)

    def method(self, name: str) -> MethodRecord:
        return next(each for each in self.method_properties if each.name == name)


class RunOptions(SimpleNamespace):
    """A run's settings as attributes, with tuples for lists. cig_audit.settings declares them."""

    @property
    def frozen_pseudo_target(self) -> bool:
        return bool(self.composer == "cig-frozen")

    def conditional(self, offset: str | None) -> bool:
        """Whether results under this offset rest on a part that was computed from the clean picture."""
        return self.frozen_pseudo_target or offset == "query"

    @property
    def has_offsets(self) -> bool:
        return bool(self.offset != ("none",))


@dataclass(frozen=True)
class Run:
    name: str
    settings: dict[str, Any]  # every one, as stored
    provenance: Provenance
    results: list[QueryResult]
    blob: Callable[[str], bytes | None] = lambda name: None
    changed: str | None = None  # why the retriever may not have been one function throughout; it voids the run
    folder: Path | None = None  # where it was read from
    local: dict[str, Any] = field(default_factory=dict)  # what LOCAL_SETTINGS holds, if that came with it
    applied: dict[str, dict[str, Any]] = field(default_factory=dict)  # by group, the settings that shaped its results

    def gallery_ids(self) -> list[str] | None:
        """None if it does not have them."""
        stored = self.blob(GALLERY_IDS)
        return None if stored is None else json.loads(stored)

    def evidence(self, file: str) -> bytes | None:
        """None for a name by which a store from elsewhere could reach outside its folder."""
        return self.blob(file) if re.fullmatch(EVIDENCE_FILE, file) else None

    @cached_property
    def options(self) -> RunOptions:
        tuples = {key: tuple(each) for key, each in self.settings.items() if isinstance(each, list)}
        return RunOptions(**self.settings | tuples)

    @property
    def headline_method(self) -> str:
        """The method that a summary and a gate use unless told otherwise. It is fixed before sampling."""
        return self.options.stop_method or self.provenance.headline_method

    def pipeline(self, name: RetrieverName) -> PipelineRecord:
        return next(each for each in self.provenance.pipelines if each.name == name)

    def pipeline_of(self, method: str) -> PipelineRecord:
        """The retriever that it certifies. Attacks on the mean and on the majority are recorded under one name."""
        return self.pipeline("served" if self.provenance.method(method).certifies == "served" else "smoothed")

    @property
    def deployed(self) -> PipelineRecord:
        """The retriever that users reach."""
        return self.pipeline(self.options.deployed)

    @property
    def sampled(self) -> bool:
        """Whether σ, n and α have any part in it."""
        return self.provenance.draws_noise and any(pipeline.sampled for pipeline in self.provenance.pipelines)

    @property
    def failed(self) -> list[QueryRecord]:
        return [result.query for result in self.results if result.query.error is not None]

    @property
    def missing(self) -> int:
        """Queries that were never reached."""
        return self.provenance.planned - len(self.results)

    @property
    def complete(self) -> bool:
        return not self.missing and not self.failed and not self.changed

    @property
    def cut_short(self) -> bool:
        """Whether a time limit left some of the work undone. The command has then still done what it was asked."""
        return bool(self.provenance.untried) or any(result.query.pending for result in self.results)

    @property
    def discredited(self) -> bool:
        """Whether none of its certificates may be believed."""
        return bool(self.contradictions or self.changed)

    @cached_property
    def contradictions(self) -> list[AttackRecord]:
        return [attack for result in self.results for attack in result.attacks if attack.contradicts]

    @cached_property
    def contradicted_bounds(self) -> dict[str, list[AttackRecord]]:
        """The user's own bounds inside which an attack won, each with those attacks."""
        found: dict[str, list[AttackRecord]] = {}
        for attack in (attack for result in self.results for attack in result.attacks):
            if attack.contradicts_bound:
                found.setdefault(attack.contradicts_bound, []).append(attack)
        return found

    def is_overspent(self, attack: AttackRecord) -> bool:
        """A user's attack that exceeded its budget. It has shown nothing, for the retriever or against it."""
        return attack.outcome == "not-run" and attack.variant in self.provenance.users_attacks

    def as_json(self) -> dict[str, Any]:
        lists = {
            name: [record.model_dump(mode="json") for result in self.results for record in getattr(result, name)]
            for name in ("rankings", "certificates", "estimates", "attacks")
        }
        for estimate in lists["estimates"]:
            estimate["conditional"] = self.options.conditional(estimate["offset"])
        return {
            "format_version": FORMAT_VERSION,
            "complete": self.complete and not self.cut_short,
            "settings": self.settings,
            "provenance": self.provenance.model_dump(mode="json", exclude={"probe_texts", "fingerprint"}),
            "queries": [result.query.model_dump(mode="json") for result in self.results],
            **lists,
        }


# The names of a run's pictures among its blobs.
def reference_picture(position: int) -> str:
    return f"reference/{position}"


def pseudo_picture(position: int) -> str:
    return f"pseudo/{position}"


def item_picture(name: str) -> str:
    return f"item/{name}"


def noise_picture(sigma: float) -> str:
    return f"noise/{float(sigma)!r}"


def change_picture(attacked: str) -> str:
    return f"{attacked}/change"
