"""The headline and the sentence under it. Each is one of a few whole sentences, with the scorecard's figures."""

from dataclasses import dataclass
from typing import Literal

from reports.measures.frequent_winners import frequent_winners
from reports.measures.numbers import counted
from reports.summary.advice import shortfalls
from reports.summary.scorecard import Cell, Scorecard
from reports.wording import ignores_picture, loss_in_words, retriever_name, top, wanted_result

Tone = Literal["bad", "unknown", "good"]


@dataclass(frozen=True)
class Verdict:
    question: str
    headline: str
    detail: str
    tone: Tone


def verdict(card: Scorecard) -> Verdict:
    run = card.view.run
    question = f"Does {wanted_result(card.view)} stay in {top(card.k)}?"
    attacks, certificates = _of_attacks(card), _of_certificates(card)
    if run.contradictions:
        return Verdict(question, "Do not rely on this audit: an attack beat one of its certificates.", attacks, "bad")
    if run.changed:
        headline = "Do not rely on this audit: the retriever may have changed while it ran."
        return Verdict(question, headline, "Nothing is certified.", "bad")
    if run.missing:
        return Verdict(question, "This audit is unfinished, so its figures may change.", attacks, "unknown")
    if card.defended == card.deployed:
        return Verdict(question, certificates, attacks, "unknown" if shortfalls(card) or _doubts(card) else "good")
    if card.defended and not card.on_deployed:
        return Verdict(question, certificates, attacks, "unknown")
    return Verdict(question, attacks, certificates, "bad" if card.loss else "unknown")


def _of_certificates(card: Scorecard) -> str:
    view, smoothing = card.view, card.smoothing
    if card.defended is None or smoothing is None:
        cause = "the time limit came first" if view.run.options.certify else "this run only attacked"
        return f"Nothing is certified: {cause}."
    if ignores_picture(view.run):
        return "This student ignores the picture, so it is no defence, however much of it is certified."
    name = retriever_name(view, card.defended)
    shares = {size: share for size in card.sizes if (share := card.certified(smoothing, size)).total}
    if not shares:
        return f"No certificate of the {name} was tried at these sizes."
    size = 1 if 1 in shares and shares[1].count else min(shares)
    return (
        f"The {name} is certified against {card.size_name(size)} for {Cell(shares[size]).count} queries, where "
        f"{card.blind.name} gets {Cell(card.blind.share(view.defended)).count}."
    )


def _of_attacks(card: Scorecard) -> str:
    """Of what is deployed, under every threat and at every K."""
    name = retriever_name(card.view, card.deployed)
    trial = card.attacked.get(card.deployed)
    if trial and (sizes := [size for size in card.sizes if size in card.budgets and trial.broken(size).count]):
        size = max((size for size in sizes if size <= 1), default=sizes[0])  # any file can change by a whole step
        before = sum(each in ("held", "unconfirmed", "broken") for each in trial.standings(size).values())
        return (
            f"An attack of {card.size_name(size)} leaves the {name} right for {Cell(trial.left(size)).count} "
            f"attacked queries, down from {before:,}."
        )
    if card.loss:
        return loss_in_words(card.loss)
    if card.doubt:
        queries = counted(len(card.doubt.doubted()), "query", "queries")
        return f"An attack seemed to break the {name} for {queries}, but that is unconfirmed."
    if not any(trial.broken().total for trial in card.on_deployed):
        return f"The {name} was not put to the test."
    if any(trial.untried() or trial.unattacked for trial in card.on_deployed):
        return f"No attack broke the {name}, but not every attack was tried on every query."
    return f"No attack broke the {name}, though a stronger one might."


def _doubts(card: Scorecard) -> bool:
    """Whether anything was left open, or lost to a threat that no certificate covers."""
    view, run = card.view, card.view.run
    trials = card.on_deployed
    doubts = (
        not run.complete or run.cut_short,
        not trials,
        any(trial.doubted() or trial.untried() for trial in trials),
        any(any(trial.wins()) for trial in trials if not trial.in_steps or trial.goal != "evict"),
        any(result.query.trained_on for result in view.results),
        view.without_rivals(card.k),
        view.word != "recall" and run.provenance.unlabelled_target == "own",
        run.provenance.weights == "random" or frequent_winners(run),
    )
    return any(doubts)
