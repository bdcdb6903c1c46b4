"""The first screen: what a reviewer tells their manager."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from reports.numbers import Share, counted, floor, in_steps
from reports.sections.evidence import WinEvidence, evidence
from reports.sections.next_step import next_step
from reports.sections.provenance import without_folders
from reports.sections.same_size import SameSize
from reports.sections.wording import (
    THREATS,
    capital,
    change_size,
    joined,
    retriever_name,
    threat_words,
    top,
    wanted_result,
)
from reports.statistics.attacks import PLAIN, RetrieverKey, Trials, Win, certified_by, clean_recall, deployed
from reports.statistics.views import SmoothingKey, View, step_size

SMOOTHING = (
    "Smoothing searches with many randomly noised copies of the picture and goes by what they agree on, which lets us "
    "prove that no small change can tip the result."
)
STEP = (
    "A step is the smallest change that a picture file can hold: one level in 255, in any or all of its pixels. Less "
    "than a step is an average over the pixels."
)


@dataclass(frozen=True)
class QuestionAndAnswer:
    question: str
    text: str
    command: str = ""


@dataclass(frozen=True)
class Summary:
    headline: str
    tone: Literal["bad", "unknown", "good"]
    answers: list[QuestionAndAnswer]
    example: WinEvidence | None  # the smallest change that won


def summary(view: View, trials: Trials) -> Summary:
    step = next_step(view, trials)
    answers = [
        QuestionAndAnswer("What is deployed?", " ".join(_what_is_deployed(view))),
        QuestionAndAnswer("Did it break?", " ".join(_did_it_break(view, trials))),
        QuestionAndAnswer("What is proved?", " ".join(_what_is_proved(view, trials))),
        QuestionAndAnswer("What is not covered?", " ".join(_not_covered(view, trials))),
        QuestionAndAnswer("What next?", step.advice, step.command),
    ]
    win = _smallest_win(trials, deployed(view), pictured=True) or _smallest_win(trials, [PLAIN], pictured=True)
    return Summary(*_headline(view, trials), answers, evidence(win) if win else None)


def _smallest_win(trials: Trials, retrievers: list[RetrieverKey], pictured: bool = False) -> Win | None:
    """At any K. A file that can be uploaded says more than a smaller change that cannot."""
    for threat in ("upload", "pixels"):
        wins = [win for retriever in retrievers for trial in trials.select(threat, retriever) for win in trial.wins()]
        if wins := [win for win in wins if win.attack.picture or not pictured]:
            return min(wins, key=lambda win: win.size)
    return None


def _headline(view: View, trials: Trials) -> tuple[str, Literal["bad", "unknown", "good"]]:
    run, users_reach = view.run, deployed(view)
    if run.contradictions:
        return "Do not rely on this audit: an attack beat one of its proofs.", "bad"
    if run.changed:
        return "Do not rely on this audit: the retriever may have changed while it ran.", "bad"
    if run.missing:
        return "This audit is unfinished, so its figures may change.", "unknown"
    name, proved, proved_for = retriever_name(view, users_reach[0]), None, None
    if view.methods:
        proved = _proved_at_one_step(view, view.smoothings[0])
        proved_for = certified_by(view, view.method, view.smoothings[0])
    if proved and proved.count and proved_for == users_reach[0]:
        text_only = view.text_only_recall(max(view.ks))
        worth_it = 2 * proved.count >= proved.total and not (text_only and text_only.count >= proved.count)
        headline = f"The deployed {name} is proved safe against a change of 1 step for {proved.in_words()} queries."
        return headline, "good" if worth_it else "unknown"
    ending = "Nothing is proved for it."
    if proved and proved.count and run.options.hardened:
        how = _how_proved(view, view.smoothings[0])
        ending = f"Hardened, it is {how} safe against 1 step for {proved.in_words()} queries."
    elif proved_for == users_reach[0]:
        ending = "Its proofs do not reach 1 step."
    trial = trials.in_whole_steps(users_reach[0], max(view.ks))
    if trial and trial.budget_for(1) == 1 and (lost := trial.broken(1)).count:
        return f"A change of 1 step broke the deployed {name} for {lost.in_words()} attacked queries. {ending}", "bad"
    if win := _smallest_win(trials, users_reach):
        name = retriever_name(view, win.trial.retriever)
        return f"A change of {change_size(win.trial, win.size)} broke the deployed {name}. {ending}", "bad"
    if _other_threats_won(trials, users_reach):
        return f"The deployed {name} broke. {ending}", "bad"
    if any(trial.broken().total for each in users_reach for trial in trials.select(retriever=each)):
        return f"Our attacks did not break the deployed {name}. {ending}", "unknown"
    return f"The deployed {name} was not put to the test. {ending}", "unknown"


def _what_is_deployed(view: View) -> Iterator[str]:
    run, k, retriever = view.run, max(view.ks), deployed(view)[0]
    how = "with no smoothing" if retriever == PLAIN else f"as a {retriever_name(view, retriever)}"
    model = without_folders(run, run.provenance.retriever)
    yield f"It is {model}, {how}, searching {run.provenance.gallery_size:,} items."
    if view.word == "recall":
        clean = clean_recall(view, retriever, k)
        yield f"With no attacker, the right result is in {top(k)} for {clean.in_words()} queries."
    else:
        yield f"Its {len(view.results):,} queries name no right result, so we ask whether the top result stays."
    if run.provenance.weights == "demo":
        yield "The demo model is small, and says nothing about published models."


def _did_it_break(view: View, trials: Trials) -> Iterator[str]:
    users_reach, k = deployed(view), max(view.ks)
    win, others = _smallest_win(trials, users_reach), _other_threats_won(trials, users_reach)
    tried = [trial for each in users_reach for trial in trials.select(retriever=each) if trial.broken().total]
    if win:
        yield (
            f"Yes. The smallest change that pushed {wanted_result(view)} out of {top(win.attack.k)} was "
            f"{change_size(win.trial, win.size)}."
        )
    elif others:
        yield "Yes."
    elif tried:
        yield "Not under our attacks, though a stronger one might succeed."
    else:
        yield "Unknown: no attack put it to the test."
    blind = {
        attack.query
        for each in users_reach
        for trial in trials.select(retriever=each)
        for attack in trial.records()
        if attack.outcome == "no-gradient"
    }
    if blind:
        yield f"For {len(blind):,} of the queries an attack had no usable gradient to follow, which shows nothing."
    yield from _losses(trials, users_reach[0], k)
    if others:
        yield f"It {'also ' if win else ''}lost results to {joined(others)}."


def _losses(trials: Trials, retriever: RetrieverKey, k: int) -> Iterator[str]:
    trial = trials.in_whole_steps(retriever, k)
    if trial is None or not trial.broken().total:
        return
    steps = trial.budget_for(1) or max(trial.budgets)
    if not trial.broken(steps).count:
        steps = max(trial.budgets)
    yield (
        f"Changes of up to {change_size(trial, steps)} pushed it out of {top(k)} for {trial.broken(steps).in_words()} "
        "attacked queries that started out right."
    )


def _other_threats_won(trials: Trials, retrievers: list[RetrieverKey]) -> list[str]:
    won = (trial for each in retrievers for trial in trials.select(retriever=each) if any(trial.wins()))
    return [
        threat_words(name).untried
        for name in dict.fromkeys(trial.threat for trial in won)
        if name not in ("upload", "pixels")
    ]


def _proved_at_one_step(view: View, smoothing: SmoothingKey) -> Share | None:
    return view.proved_at(smoothing, max(view.ks), view.method, 1)


def _what_is_proved(view: View, trials: Trials) -> Iterator[str]:
    if view.run.contradictions:
        yield "Nothing. An attack won where a proof said that none could, so no proof of this run counts."
        return
    if view.run.changed:
        yield "Nothing yet. A proof is about one fixed retriever, and this one may have changed."
        return
    if not view.methods:
        yield "Nothing was proved: this run only attacked. An attack that fails does not show that all would."
        return
    if certified_by(view, view.method, view.smoothings[0]) not in deployed(view):
        yield "Nothing for what is deployed."
    for smoothing in view.smoothings:
        yield _proof(view, smoothing)
    text_only, proved = view.text_only_recall(max(view.ks)), _proved_at_one_step(view, view.smoothings[0])
    if text_only and text_only.count and proved and proved.count:
        yield f"Ignoring the picture altogether gets {text_only.count:,.0f} right."
    tests = (trial for trial in trials.select() if trial.retriever != PLAIN and trial.in_steps)
    if not any(trial.broken().total for trial in tests):
        yield "No attack has tested that."
    elif SameSize(view, trials).buys_nothing():
        yield "But it withstood our attacks no better: against them, smoothing buys nothing."


def _how_proved(view: View, smoothing: SmoothingKey) -> str:
    return "conditionally proved" if view.conditional(smoothing) else "proved"


def _proof(view: View, smoothing: SmoothingKey) -> str:
    k, name = max(view.ks), retriever_name(view, certified_by(view, view.method, smoothing))
    if view.certifies(view.method) == "majority":
        name += ", going by the majority,"
    at_one, smaller = _proved_at_one_step(view, smoothing), view.headline_radius(smoothing) / step_size(view.run)
    claim = (
        f"The {name} is {_how_proved(view, smoothing)} to keep {wanted_result(view)} in {top(k)} under any change of"
    )
    at_smaller = view.proved_at(smoothing, k, view.method, smaller)
    if at_smaller and smaller < 1 and not at_smaller.count:
        return f"The {name} is not proved against even {in_steps(floor(smaller))} for any query."
    if at_one and at_smaller and smaller < 1 and 2 * at_one.count < at_one.total:
        return (
            f"{claim} {in_steps(floor(smaller))} for {at_smaller.in_words()} queries, and of 1 step for "
            f"{at_one.count or 'none'}."
        )
    steps, share = (1, at_one) if at_one else (smaller, at_smaller)
    assert share is not None
    return f"{claim} {in_steps(floor(steps))} for {share.in_words()} queries ({share})."


def _not_covered(view: View, trials: Trials) -> Iterator[str]:
    run = view.run
    if not view.methods or run.discredited:
        yield "Any attack that is stronger than ours."
    else:
        planted = run.options.planted if view.certifies(view.method) == "served" else 0
        gallery = f"more than {counted(planted, 'planted picture')}" if planted else "planted pictures"
        yield f"The proof says nothing of larger changes, crops, a changed text or {gallery}."
        if not view.covers_uploads:
            yield "Its steps are those of the resized picture, not of the uploaded file."
        elif count := sum(
            row is not None and row.upload_steps is None
            for row in view.certificates(view.smoothings[0], max(view.ks), view.method)
        ):
            yield f"For {count:,} of the queries it does not cover the resize, so they count as not proved."
    tried = {trial.threat for trial in trials.select(goal=None)}
    if untried := [words.untried for name, words in THREATS.items() if name not in tried and name != "pixels"]:
        yield capital(f"we did not try {joined(untried, 'or')}.")
