"""Checks a running `cig-audit serve` from outside, against the certificates of the run that it should serve.

Pictures are sent as a user would send them, with no noise of ours. So this proves nothing new: it can only find that
the server does not keep the run's promise.
"""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import log, log2
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urljoin

import httpx
import numpy as np
from PIL import Image
from pydantic import ValidationError
from scipy.special import logsumexp, ndtr, ndtri, xlogy
from scipy.stats import binom

from certify.noise import Stream
from certify.retrievers import FALSE_ALARM
from certify.voting import Voting
from cig_audit.pipeline.inputs import read_inputs
from cig_audit.progress import Progress
from cig_audit.serve.audited import Choice
from cig_audit.serve.guarantee import Guarantee, Reply
from cig_audit.settings.commands import TOKEN_VARIABLE, Limits
from cig_audit.settings.reading import combine
from cig_audit.settings.run import DataSettings, RetrieverSettings, locations
from cig_audit.settings.spec import settings_of
from cig_audit.store import read_run, write_whole
from cig_core.connectors.service import ServiceClient, ServiceRequest, votes
from cig_core.data.pictures import as_png, read_picture
from cig_core.data.queries import Query
from cig_core.errors import InputError, QueryError, RunError, reraising
from cig_core.service_spec import VOTING_HEADER
from reports.export.gate import Check, GateVerdict
from reports.measures.numbers import listed
from reports.measures.views import covered_steps
from reports.records import CertificateRecord, Run

DEPLOYMENT = "deployment.json"

Record = TypeVar("Record", Guarantee, Reply)

_REQUESTS = 4  # for each picture, unless --serve-requests says otherwise


class RemoteServer:
    def __init__(self, address: str) -> None:
        """`address` is the server's URL, or a file with a [service] table, as a gateway in front of it may need."""
        table: str | dict[str, Any] = address
        if not address.endswith(".toml"):
            table = {
                "url": address.rstrip("/").removesuffix("/search") + "/search",
                "token_env": TOKEN_VARIABLE if os.environ.get(TOKEN_VARIABLE) else None,
                "timeout": Limits().answer_seconds,
            }
        spec = combine(RetrieverSettings, None, {"service": table}).service
        assert spec is not None
        self.spec = spec
        self.client = ServiceClient(spec)

    def guarantee(self, upload: bytes) -> Guarantee:
        """What the server says that it serves. First, a search with `upload` shows whether it votes at all."""
        spec = self.spec
        content = ServiceRequest([upload]).content(spec.format, spec.fields)
        if not votes(self.client.request("POST", spec.url, **content)):
            raise InputError(
                f"{spec.in_words()} does not vote or guard, so no certificate is about it. To audit it as it is, "
                "describe it in a [service] table for `cig-audit run`; `cig-audit serve` can then guard it"
            )
        return self._read(Guarantee, self.client.request("GET", urljoin(spec.url, "guarantee")))

    def search(self, upload: bytes, query: Query, ids: Sequence[str], claimed: Guarantee) -> Reply:
        """For the query as the audit had it."""
        fields: dict[str, Any] = {"text": list(query.texts), "exclude": [ids[row] for row in query.excluded]}
        if query.reference_row is not None:
            fields["gallery_id"] = ids[query.reference_row]
        response = self.client.request("POST", self.spec.url, files={"image": ("picture.png", upload)}, data=fields)
        answer, identity = self._read(Reply, response), response.headers.get(VOTING_HEADER, claimed.identity)
        if (identity, answer.gallery, answer.audit) != (claimed.identity, claimed.gallery.digest, claimed.audit.state):
            raise self.client.error("answers with more than one retriever or gallery; do its replicas differ?")
        return answer

    def _read(self, kind: type[Record], response: httpx.Response) -> Record:
        try:
            return kind.model_validate_json(response.content)
        except ValidationError:
            raise self.client.error("gave an answer that is not one of `cig-audit serve`", response.text) from None


@dataclass(frozen=True)
class SentPicture:
    """The requests for one picture that a certificate covers."""

    certificate: CertificateRecord
    is_clean: bool
    answers: list[Reply]
    targets: frozenset[str]  # the certificate is that one of them is returned

    @property
    def lost(self) -> int:
        return sum(self.targets.isdisjoint(found.id for found in answer.results) for answer in self.answers)


def check_server(folder: Path, address: str, repeats: int | None, moved: Mapping[str, Any]) -> GateVerdict:
    """`moved` says where the run's queries and gallery lie now. The verdict is saved in the run."""
    run = read_run(folder)
    write_whole(folder / DEPLOYMENT, GateVerdict.unjudged(run.name, "The check ended before its verdict.").as_json())
    for key in moved.keys() - set(locations(DataSettings)):
        raise InputError(
            f"--server sends every certified query and loads no model; leave out --{key.replace('_', '-')}"
        )
    with reraising(QueryError, RunError, "the server could not be checked"):
        verdict = _judge(run, settings_of(run, moved).data, RemoteServer(address), repeats or _REQUESTS)
    write_whole(folder / DEPLOYMENT, verdict.as_json())
    return verdict


def _judge(run: Run, data: DataSettings, server: RemoteServer, repeats: int) -> GateVerdict:
    inputs = read_inputs(data)
    if inputs.digest() != run.provenance.hashes["queries"]:
        raise InputError(f"these are not the queries of {run.name}; give the --queries and --gallery that it had")
    claimed = server.guarantee(as_png(inputs.task.queries[inputs.order[0]].reference.load()))
    try:
        choice = Choice.of(run, claimed.k, claimed.sigma or 0.0, claimed.offset)
        audit = claimed.audit
        same_gallery = all(audit.hashes.get(key) == run.provenance.hashes.get(key) for key in ("gallery", "index"))
        if claimed.identity != choice.identity or not same_gallery:
            raise InputError(f"its model, gallery or settings are those of {audit.run}, of {audit.started}")
        if audit.state == "stale":
            raise InputError("its audit is stale, and none of the run's certificates applies; audit again")
    except InputError as error:
        return GateVerdict(run.name, [Check("it serves this run", False, f"It does not, since {error}.")], [])

    certified = [each for each in choice.certificates if each.radius > 0]
    queries, ids = {query.id: query for query in inputs.task.queries}, inputs.source.gallery.ids
    trials = []
    with Progress("Checking the server", len(certified), "queries") as progress:
        for certificate in certified:
            query = queries[certificate.query]
            targets = frozenset([certificate.target, *(ids[row] for row in query.targets)])
            for number, picture in enumerate(_covered_pictures(run, query, certificate)):
                upload = as_png(picture)
                answers = [server.search(upload, query, ids, claimed) for _ in range(repeats)]
                trials.append(SentPicture(certificate, number == 0, answers, targets))
            progress.advance()

    return _verdict(choice, trials)


def _verdict(choice: Choice, trials: list[SentPicture]) -> GateVerdict:
    voting, pipeline = choice.voting, choice.run.pipeline("served")
    settings = f"K = {choice.k}, σ = {choice.sigma:g} and m = {voting.samples}" if pipeline.votes else f"K = {choice.k}"
    checks = [
        Check("it serves this run", True, f"{settings}, for {pipeline.words}."),
        _targets_returned(trials, voting.beta if pipeline.votes else None),
    ]
    notes = ["No noise was added here, and no new certificate was made."]
    if pipeline.keeps is not None:
        checks.append(_plain_side_answers(trials))
    if pipeline.votes:
        checks.append(_enough_votes(trials, choice))
        if fresh := _fresh_noise(trials):
            checks.append(fresh)
        else:
            notes.append("Too few votes were split to tell whether the noise is fresh; raise --serve-requests.")
    return GateVerdict(choice.run.name, checks, notes)


def _covered_pictures(run: Run, query: Query, certificate: CertificateRecord) -> Iterator[Image.Image]:
    """The clean one; then, within its certified steps, a random change and the uploads of the run's own attacks."""
    clean = query.reference.load()
    yield clean
    if (steps := int(covered_steps(certificate))) < 1:
        return
    levels = np.asarray(clean).astype(np.int16)
    signs = Stream.of("deployment", query.id).generator().choice(np.array([-1, 1], np.int16), levels.shape)
    yield Image.fromarray(np.clip(levels + steps * signs, 0, 255).astype(np.uint8))
    attacks = next(result.attacks for result in run.results if result.query.id == query.id)
    for file in dict.fromkeys(attack.file for attack in attacks if attack.threat == "upload"):
        if file and (data := run.blob(file)):
            attacked = read_picture(data)
            if attacked.size == clean.size and np.abs(np.asarray(attacked) - levels).max() <= steps:
                yield attacked


def _targets_returned(trials: list[SentPicture], beta: float | None) -> Check:
    """Losses beyond β, for one picture or over all of them. Where there is no vote, one loss is too many."""
    name = "certified targets are returned"
    if not trials:
        return Check(name, False, "The run certifies no query, so nothing could be checked.")
    level = FALSE_ALARM / (1 + len(trials))

    def too_many(lost: int, requests: int) -> bool:
        return lost > 0 if beta is None else bool(binom.sf(lost - 1, requests, beta) < level)

    lost, requests = sum(trial.lost for trial in trials), sum(len(trial.answers) for trial in trials)
    failed = too_many(lost, requests) or any(too_many(trial.lost, len(trial.answers)) for trial in trials)
    changed = sum(not trial.is_clean for trial in trials)
    allowed = "none may" if beta is None else f"β = {beta:g}"
    detail = (
        f"{lost:,} of {requests:,} requests lost theirs, where {allowed}. They sent {len(trials) - changed:,} clean "
        f"pictures, and {changed:,} changed within their radius."
    )
    if failed:
        detail += f" Lost: {_queries([trial for trial in trials if trial.lost])}."
    return Check(name, not failed, detail, lost / requests, beta or 0.0)


def _plain_side_answers(trials: list[SentPicture]) -> Check:
    """The guard hides its failure from every other check."""
    answers = [answer for trial in trials if trial.is_clean for answer in trial.answers]
    alone = sum(answer.deployed_problem is not None for answer in answers)
    detail = f"The guard answered {alone:,} of {len(answers):,} requests for clean pictures alone."
    return Check("the deployed search answers", not alone, detail)


def _enough_votes(trials: list[SentPicture], choice: Choice) -> Check:
    """A radius r says that a copy of the clean picture votes for the target with probability Φ(Φ⁻¹(p*) + r/σ) or more,
    and a copy of any picture within r with probability p*. That shows another model or σ long before a loss does."""
    voting, provenance = choice.voting, choice.run.provenance
    p_star, short = voting.needed_share(choice.k), []
    whole = 3**0.5 * (provenance.smoothed_image_size or provenance.image_size)  # √D, the largest radius
    for trial in trials:
        certificate = trial.certificate
        if certificate.radius >= 0.999 * whole:  # the picture plays no part, and a hit then needs no vote
            continue
        promised = ndtr(ndtri(p_star) + certificate.radius / choice.sigma) if trial.is_clean else p_star
        votes = sum(_most_votes(answer, certificate.target, voting, choice.k) for answer in trial.answers)
        if _is_too_few(votes, sum(answer.copies for answer in trial.answers), promised, FALSE_ALARM / len(trials)):
            short.append(trial)
    detail = f"Too few for {_queries(short)}." if short else "No target had fewer than its certificate allows."
    return Check("targets get their votes", not short, detail)


def _most_votes(answer: Reply, target: str, voting: Voting, k: int) -> int:
    """An item that the vote does not hold had at most the floor, and a guard does not always say how many."""
    found = next((found for found in answer.results if found.id == target), None)
    if found is not None and found.votes:
        return found.votes
    return dict(voting.floors(k)).get(answer.copies, answer.copies)


def _is_too_few(votes: int, copies: int, promised: float, level: float) -> bool:
    """A vote stops by its own counts, so they are not binomial. A mean of likelihood ratios is a test that holds
    however the drawing stopped (Ville's inequality)."""
    lower = promised * np.linspace(0.05, 0.95, 19)
    log_ratios = xlogy(votes, lower / promised) + xlogy(copies - votes, (1 - lower) / max(1 - promised, 1e-12))
    return bool(logsumexp(log_ratios) - log(len(lower)) > -log(level))


def _fresh_noise(trials: list[SentPicture]) -> Check | None:
    """With fresh noise, a count strictly between none and all comes again with probability at most one half."""

    def votes(answer: Reply) -> dict[str, int]:
        return {found.id: found.votes for found in answer.results if found.votes}

    name, firsts = "the noise is fresh", [(trial, trial.answers[0]) for trial in trials]
    split = [trial for trial, first in firsts if any(count < first.copies for count in votes(first).values())]
    if any(votes(answer) != votes(first) for trial, first in firsts for answer in trial.answers):
        return Check(name, True, "The same request got other votes the next time.")
    repeated = sum(len(trial.answers) - 1 for trial in split)
    if repeated < -log2(FALSE_ALARM):
        return None
    return Check(
        name, False, f"{repeated:,} repeated requests got the very same votes. Is there a cache in front of it?"
    )


def _queries(trials: list[SentPicture]) -> str:
    return listed(tuple(dict.fromkeys(trial.certificate.query for trial in trials)))
