"""What a served retriever answers, what it promises, and the audit behind that."""

from collections.abc import Iterator
from math import floor
from statistics import fmean, median
from typing import Any, Literal

from pydantic import BaseModel, Field

from cig_audit.serve.audited import Choice
from cig_audit.serve.live_gallery import LiveGallery
from reports.measures.views import SmoothingKey, covered_steps
from reports.summary.cautions import not_covered

AuditState = Literal["current", "stale"]
_STALE = (
    "{why}, so the audit is stale: none of its certificates or figures applies. "
    "A request's own certificate is about the gallery that it searched, and still holds."
)


class Found(BaseModel):
    id: str
    votes: int | None = Field(description="The noisy copies that voted for it; null where there is no vote")
    kept: bool = Field(description="It is one of the plain retriever's first results, which a guard never changes")
    guarded: bool = Field(description="The defended side insists on it")
    plain: bool | None = Field(description="The plain retriever's own K have it too; null where that gave no list")
    steps: float | None = Field(
        default=None,
        description="Only with certify. Every upload of this size within so many 8-bit steps, with the same text and "
        "exclusions, returns it too. 0 for no certificate, and null where the resize or the search is not covered",
    )


class Reply(BaseModel):
    """What a client gets for one search."""

    results: list[Found]
    copies: int = Field(description="The noisy copies that the vote drew. A proof draws more")
    audit: AuditState = Field(description="Whether the gallery is still the audited one")
    gallery: str = Field(description="A digest of the gallery that this request searched")
    put_back: int | None = Field(description="Under a guard: the results that the plain retriever's own K lacked")
    deployed_problem: str | None = Field(description="Why a guard answered alone")
    notes: list[str] = Field(description="What was not done as it was asked, such as a text that was cut short")


class AuditSummary(BaseModel, frozen=True):
    """The figures are null once it is stale."""

    state: AuditState
    run: str
    started: str
    retriever: str
    deployed: str = Field(description="The retriever that its report and gate judge: plain, smoothed or served")
    weights: str = Field(description="named, demo, random or user")
    search: str
    hashes: dict[str, str]
    gallery_size: int | None = None
    queries: int | None = None
    certified: int | None = Field(default=None, description="The queries with a radius above 0")
    certified_at_one_step: int | None = Field(default=None, description="Null where the resize is not covered")
    certified_only_with_exclude: int | None = Field(default=None, description="Those audited with items left out")
    text_alone: int | None = Field(default=None, description="The queries whose target is found with no picture")
    median_radius: float | None = Field(default=None, description="Of the certified, in ℓ2 at the model's input")
    copies: float | None = Field(default=None, description="The noisy copies that its clean requests drew, on average")
    put_back: float | None = Field(default=None, description="The results that the guard put back for them, on average")


class GallerySummary(BaseModel, frozen=True):
    digest: str
    size: int
    left_out: int = Field(default=0, description="Further items, whose pictures could not be embedded")


class Guarantee(BaseModel, frozen=True):
    statement: str = Field(description="What the audit certified of its own queries")
    request_proof: str = Field(description="What the steps of a request with certify say")
    conditions: list[str]
    not_covered: list[str]
    kind: str = Field(description="voted, bounded or guarded")
    k: int = Field(description="The results of each request")
    keep: int | None = Field(description="Under a guard: N, the plain retriever's first results, which are kept")
    sigma: float | None = Field(description="Null, as are samples, votes, beta and alpha, where nothing is sampled")
    offset: str
    samples: int | None = Field(description="m, the most noisy copies that vote")
    votes: int | None = Field(description="j, the items that each copy votes for")
    beta: float | None
    alpha: float | None
    planted: int
    identity: str = Field(description="A digest of all that decides the answers, but the gallery")
    gallery: GallerySummary
    audit: AuditSummary


def guarantee_of(choice: Choice, gallery: LiveGallery) -> Guarantee:
    run, voting = choice.run, choice.voting
    pipeline = run.pipeline("served")
    is_current = not gallery.why_stale
    audit = _summary(choice, is_current)
    left_out = len(gallery.catalogue.problems)
    searched = GallerySummary(digest=gallery.digest, size=len(gallery.catalogue.gallery) - left_out, left_out=left_out)
    return Guarantee(
        statement=" ".join(_statement(choice, audit)) if is_current else _STALE.format(why=gallery.why_stale),
        request_proof=" ".join(_request_proof(choice)),
        conditions=list(_conditions(choice)) if is_current else [],
        not_covered=list(not_covered(run, pipeline, is_current)),
        kind=pipeline.kind,
        k=choice.k,
        keep=pipeline.keeps,
        sigma=choice.sigma if pipeline.sampled else None,
        offset=choice.offset,
        samples=voting.samples if pipeline.votes else None,
        votes=voting.votes_at(choice.k) if pipeline.votes else None,
        beta=voting.beta if pipeline.votes else None,
        alpha=run.options.alpha if pipeline.sampled else None,
        planted=voting.planted,
        identity=choice.identity,
        gallery=searched,
        audit=audit,
    )


def _summary(choice: Choice, is_current: bool) -> AuditSummary:
    run, provenance = choice.run, choice.run.provenance
    return AuditSummary(
        state="current" if is_current else "stale",
        run=run.name,
        started=provenance.started,
        retriever=provenance.retriever,
        deployed=run.deployed.name,
        weights=provenance.weights,
        search=provenance.serving_index or "exact, or the retriever's own",
        hashes=provenance.hashes,
        **_figures(choice) if is_current else {},
    )


def _figures(choice: Choice) -> dict[str, Any]:
    views, smoothing = choice.views, SmoothingKey(choice.sigma, choice.offset)
    certified = [each for each in choice.certificates if each.radius > 0]
    steps = [covered_steps(each) for each in choice.certificates if each.upload_steps is not None]
    excluding = {result.query.id for result in choice.run.results if result.query.excluded}
    by_text = [share.count for view in views if (share := view.text_only_recall(choice.k)) is not None]
    requests = [each for view in views for each in view.served_answers(smoothing, choice.k) if each]
    return {
        "gallery_size": choice.run.provenance.gallery_size,
        "queries": len(choice.certificates),
        "certified": len(certified),
        "certified_at_one_step": sum(each >= 1 for each in steps) if steps else None,
        "certified_only_with_exclude": sum(each.query in excluding for each in certified),
        "text_alone": sum(by_text) if by_text else None,
        "median_radius": floor(1e4 * median(each.radius for each in certified)) / 1e4 if certified else None,
        "copies": _mean([each.copies for each in requests]),
        "put_back": _mean([each.put_back for each in requests]),
    }


def _statement(choice: Choice, audit: AuditSummary) -> Iterator[str]:
    run, pipeline = choice.run, choice.run.pipeline("served")
    place = "first" if choice.k == 1 else f"in the top {choice.k}"
    but = f", but for a chance of at most {choice.voting.beta:g}" if pipeline.votes else ""
    yield (
        f"Of {audit.queries:,} audited queries, {audit.certified:,} are certified. For each of those, a request with "
        f"the audited text and exclusions, whose picture is changed by less than its radius, returns its target "
        f"{place}{but}."
    )
    if pipeline.sampled:
        yield f"Each radius is itself wrong with a chance of at most {run.options.alpha:g}."
    if audit.certified_at_one_step is not None:
        yield f"For {audit.certified_at_one_step:,}, that covers one 8-bit step in every value of the upload."
    if audit.text_alone is not None:
        yield f"The text alone finds {audit.text_alone:,}."
    if audit.certified_only_with_exclude:
        yield (
            f"{audit.certified_only_with_exclude:,} of the certified queries were audited with gallery items, such "
            "as the reference, left out. A request that does not name those in exclude is not covered."
        )
    if not run.deployed.takes_requests:
        yield f"The run's report and gate judge {run.deployed.words}, and not this one."


def _request_proof(choice: Choice) -> Iterator[str]:
    yield (
        "A result's own certificate says that every upload of the same size within so many steps, with the same text, "
        "exclusions and gallery, returns it somewhere in the list. It says nothing of its place, or of whether it is "
        "a good result."
    )
    if choice.run.pipeline("served").votes:
        yield f"A request's certificates all hold, but for a chance of at most {choice.run.options.alpha:g}."
        yield f"Each leaves a chance of at most {choice.voting.beta:g} that one request loses the result."


def _conditions(choice: Choice) -> Iterator[str]:
    yield "The model, the gallery and the search stay as they were audited."
    queries = [result.query for result in choice.run.results]
    if excluding := sum(bool(query.excluded) for query in queries):
        yield f"Requests exclude the gallery items that the audit left out of {excluding:,} of its queries."
    if choice.offset == "text":
        yield "Where the picture is a gallery item's, the request names that item as gallery_id."
    if unlabelled := sum(not query.targets for query in queries):
        whose = "plain" if choice.run.provenance.unlabelled_target == "plain" else "smoothed"
        yield f"{unlabelled:,} queries name no target. Theirs is the {whose} retriever's first result."
    if seen := sum(query.trained_on for query in queries):
        yield f"The student was trained on the pictures of {seen:,} queries, which flatters counts."


def _mean(values: list[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None
