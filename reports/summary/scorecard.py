"""The one K, noise and attack that the first screen is about, so that its sentences, chart and table agree."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from math import inf
from typing import Literal

from reports import figures
from reports.details.tables import Table
from reports.figures import Axis, Chart, Panel
from reports.measures.attacks import PLAIN, RetrieverKey, Trial, Trials, certified_by, clean_recall, deployed
from reports.measures.frequent_winners import frequent_winners
from reports.measures.numbers import Share, counted, floor, in_steps
from reports.measures.views import SmoothingKey, View, cut_short, step_size
from reports.wording import (
    GOALS,
    capital,
    change_size,
    doubts,
    measure,
    protection,
    retriever_name,
    threat_words,
    top,
    variant_of,
    wanted_result,
)

_NEAREST_TO_A_FILE_LAST = ("l2", "linf", "steps")
_MOST_SIZES = 6
_STEPS_WITH_NO_ATTACK = 8
Tone = Literal["bad", "unknown", "good"]


@dataclass(frozen=True)
class Focus:
    trials: Trials

    @property
    def view(self) -> View:
        return self.trials.view

    @cached_property
    def on_deployed(self) -> list[Trial]:
        """Every attack on what users reach, whether it ran or not."""
        return [trial for trial in self.trials.all if trial.retriever in deployed(self.view)]

    @cached_property
    def loss(self) -> Trial | None:
        """The attack that says most, of those that broke what is deployed."""
        return max((trial for trial in self.on_deployed if any(trial.wins())), key=self._weight, default=None)

    @cached_property
    def doubt(self) -> Trial | None:
        """The same, of those that only seemed to."""
        return max((trial for trial in self.on_deployed if trial.doubted()), key=self._weight, default=None)

    @cached_property
    def _beat_a_proof(self) -> Trial | None:
        return next((each for each in self.trials.all if any(attack.contradicts for attack in each.records())), None)

    @property
    def _subject(self) -> Trial | None:
        return self._beat_a_proof or self.loss or self.doubt

    @property
    def k(self) -> int:
        return self._subject.k if self._subject else max(self.view.ks)

    @property
    def smoothing(self) -> SmoothingKey | None:
        own = self._subject.retriever.smoothing if self._subject else None
        return own or next(iter(self.view.smoothings), None)

    @property
    def deployed(self) -> RetrieverKey:
        return next(each for each in deployed(self.view) if each.smoothing in (None, self.smoothing))

    @property
    def certified(self) -> RetrieverKey | None:
        """What the proofs are about, unless there are none to believe."""
        if self.smoothing is None or not self.view.methods or self.view.run.discredited:
            return None
        return certified_by(self.view, self.view.method, self.smoothing)

    @cached_property
    def attack(self) -> Trial | None:
        """The attack on the picture under which the retrievers are compared."""
        found = [trial for trial in self.trials.select(k=self.k) if trial.in_steps]
        if any(trial is self._subject for trial in found):
            return self._subject
        return max(found, key=lambda trial: (trial.retriever == self.deployed, self._reach(trial)), default=None)

    @cached_property
    def attacked(self) -> dict[RetrieverKey, Trial]:
        """The retrievers that faced that very attack."""
        return {trial.retriever: trial for trial in self._alike(self.attack)} if self.attack else {}

    @property
    def on_average(self) -> bool:
        """Whether sizes limit only the root mean square of a change (ℓ2), rather than each value (ℓ∞)."""
        return self.attack.norm == "l2" if self.attack else not self.view.covers_uploads

    @cached_property
    def sizes(self) -> list[float]:
        """In steps. Between an attack's budgets nothing was tried, so these are among them."""
        run, attack = self.view.run, self.attack
        if attack and attack.norm != "steps":
            return attack.budgets[:_MOST_SIZES]
        if self.on_average:
            radii = [self.view.stop_radius] if self.view.stop_radius else run.provenance.budgets[:_MOST_SIZES]
            return [radius / step_size(run) for radius in radii]
        most = int(max(attack.budgets)) if attack else _STEPS_WITH_NO_ATTACK
        return sorted({*(2**power for power in range(most.bit_length())), most})[:_MOST_SIZES]

    @property
    def decided_up_to(self) -> float:
        """In steps. A run that stopped early says nothing of larger changes."""
        return (self.view.stop_radius or inf) / step_size(self.view.run)

    def proved_sizes(self, smoothing: SmoothingKey) -> list[float]:
        """For each query, the largest size that is proved, in the attack's own norm."""
        view = self.view
        if self.on_average:
            return [radius / step_size(view.run) for radius in view.radii(smoothing, self.k, view.method)]
        return view.radii_in_steps(smoothing, self.k, view.method)

    def proved(self, smoothing: SmoothingKey, size: float) -> Share | None:
        """None if it was not decided."""
        if size > self.decided_up_to:
            return None
        return Share.of(own > 0 and own >= size for own in self.proved_sizes(smoothing))

    @property
    def plain_does_better(self) -> bool:
        """Under the same attack, the plain retriever kept more queries than the certified one at every size."""
        plain, own = self.attacked.get(PLAIN), self.attacked.get(self.certified or PLAIN)
        if plain is None or own is None or own.untried():
            return False
        return all(plain.left(size).count > own.left(size).count for size in self.sizes)

    def _alike(self, trial: Trial) -> Iterator[Trial]:
        """Equal ℓ2 budgets are unequal changes on inputs of two sizes."""
        same = self.trials.select(trial.threat, k=trial.k, norm=trial.norm)
        return (other for other in same if other.unit == trial.unit)

    def _reach(self, trial: Trial) -> tuple[int, int]:
        kinds = {other.retriever.kind for other in self._alike(trial)}
        return len(kinds), _NEAREST_TO_A_FILE_LAST.index(trial.norm) if trial.in_steps else 0

    def _weight(self, trial: Trial) -> tuple[object, ...]:
        at_its_k = self._beat_a_proof is not None and trial.k == self._beat_a_proof.k
        return at_its_k, trial.goal == "evict", trial.in_steps, trial.broken().count > 0, trial.k, self._reach(trial)


def chart(focus: Focus) -> Chart:
    view, sizes, series = focus.view, focus.sizes, []
    if focus.certified and focus.smoothing:
        label, up_to = f"{_name(focus, focus.certified)}, proved", min(max(sizes), focus.decided_up_to)
        series.append(figures.survival(label, focus.proved_sizes(focus.smoothing), sizes, 0, up_to))
    subject = focus.attack.retriever if focus.attack else None
    for retriever in dict.fromkeys([focus.deployed, focus.certified, subject, PLAIN]):
        if retriever and (trial := focus.attacked.get(retriever)):
            series.append(figures.under_attack(f"{_name(focus, retriever)}, attacked", trial, sizes))
    series = figures.with_text_only(view, focus.k, series, "The text alone")
    unit = "8-bit steps on average (ℓ2)" if focus.on_average else "8-bit steps (ℓ∞)"
    x, y = Axis(f"Size of the change, in {unit}", linear_below=sizes[0], ticks=sizes), Axis(measure(view), share=True)
    panels = [Panel(capital(f"{wanted_result(view)} in {top(focus.k)}"), series, focus.k)] if series else []
    caption = "A proof is worth what it adds to the text alone."
    if focus.attack and len(focus.attack.sample) < len(view.results):
        caption += " Only some queries were attacked, so the lines of attack and proof may cross."
    return Chart("summary", f"{view.word.capitalize()} against steps", caption, x, y, panels)


def table(focus: Focus) -> Table:
    view, rows = focus.view, []
    proved = [certified_by(view, view.method, each) for each in view.smoothings] if focus.certified else []
    for retriever in dict.fromkeys([PLAIN, *deployed(view), *proved, *focus.attacked]):
        name, clean = _name(focus, retriever), _cell(clean_recall(view, retriever, focus.k))
        if trial := focus.attacked.get(retriever):
            rows.append(
                [f"{name}, attacked", *(_cell(trial.left(size), doubts(trial, size)) for size in (0, *focus.sizes))]
            )
        elif retriever not in proved or focus.attack:
            rows.append([f"{name}, attacked", clean, *["not tried"] * len(focus.sizes)])
        if retriever in proved and retriever.smoothing:
            shares = (focus.proved(retriever.smoothing, size) for size in focus.sizes)
            rows.append([f"{name}, proved", clean, *(_cell(share) if share else "not decided" for share in shares)])
    if text_only := view.text_only_recall(focus.k):
        rows.append(["The text alone", *[_cell(text_only)] * (1 + len(focus.sizes))])
    caption = f"Queries that keep {wanted_result(view)} in {top(focus.k)}. "
    if focus.attack:
        caption += f"The attack is the same in every row: {threat_words(focus.attack.threat).changes}. "
    caption += (
        "A size limits the average change (root mean square)." if focus.on_average else "A size limits each value."
    )
    caption += " Attacks count the attacked queries, and proofs count all."
    columns = ["Retriever", "No attacker", *(in_steps(f"{size:.3g}") for size in focus.sizes)]
    return Table("same-size", "At the same size", caption, columns, rows)


def _name(focus: Focus, retriever: RetrieverKey) -> str:
    name = retriever_name(focus.view, retriever)
    return f"Deployed {name}" if retriever in deployed(focus.view) else capital(name)


def _cell(share: Share, remark: str = "") -> str:
    return f"{share} ({share.in_words()}{remark})" if share.total else "not tried"


@dataclass(frozen=True)
class Verdict:
    question: str
    headline: str
    detail: str
    tone: Tone


def verdict(focus: Focus) -> Verdict:
    run, proved = focus.view.run, proved_share(focus)
    question = f"Does {wanted_result(focus.view)} stay in {top(focus.k)}?"
    attacks, proof = _of_attacks(focus), _of_proof(focus)
    if run.contradictions:
        return Verdict(question, "Do not rely on this audit: an attack beat one of its proofs.", attacks, "bad")
    if run.changed:
        headline = "Do not rely on this audit: the retriever may have changed while it ran."
        return Verdict(question, headline, "Nothing is proved.", "bad")
    if run.missing:
        return Verdict(question, "This audit is unfinished, so its figures may change.", attacks, "unknown")
    if proved and proved.count and focus.certified == focus.deployed:
        return Verdict(question, proof, attacks, "good" if worth_deploying(focus) and _no_doubts(focus) else "unknown")
    return Verdict(question, attacks, proof, "bad" if focus.loss else "unknown")


def _proof_size(focus: Focus) -> float:
    return min(1, focus.decided_up_to)


def proved_share(focus: Focus) -> Share | None:
    """At one step, or as far towards it as the run decided."""
    if focus.certified is None or focus.smoothing is None:
        return None
    return focus.view.proved_at(focus.smoothing, focus.k, focus.view.method, _proof_size(focus))


def worth_deploying(focus: Focus) -> bool:
    """The proof covers more queries than the text alone gets right, and half as many as the plain retriever does."""
    proved, text_only = proved_share(focus), focus.view.text_only_recall(focus.k)
    if proved is None or _proof_size(focus) < 1 or proved.count <= (text_only.count if text_only else 0):
        return False
    return 2 * proved.count >= sum(focus.view.plain_flags(focus.k))


def _no_doubts(focus: Focus) -> bool:
    view, run, trials = focus.view, focus.view.run, focus.on_deployed
    doubts = (
        not run.complete or cut_short(run),
        run.options.attack != "none" and not trials,
        any(trial.doubted() or trial.untried() for trial in trials),
        any(any(trial.wins()) for trial in trials if not trial.in_steps or trial.goal != "evict"),  # beyond any proof
        any(result.query.trained_on for result in view.results),
        view.conditional(focus.smoothing) or view.without_rivals(focus.k),
        view.word != "recall" and run.provenance.unlabelled_target == "own",
        run.provenance.weights == "random" or frequent_winners(run),
    )
    return not any(doubts)


def _of_proof(focus: Focus) -> str:
    view, proved = focus.view, proved_share(focus)
    if proved is None or focus.certified is None:
        return "Nothing was proved: this run only attacked."
    if focus.certified == focus.deployed:
        subject = f"The deployed {retriever_name(view, focus.deployed)}"
    else:
        how = capital(protection(view, focus.certified))
        subject = f"Nothing is proved for it as it is. {how}{variant_of(view, focus.smoothing)}, it"
    verb = "conditionally proved" if view.conditional(focus.smoothing) else "proved"
    claim = f"{subject} is {verb} safe against {in_steps(floor(_proof_size(focus)))} for {proved.in_words()} queries"
    if view.method in view.methods_for("majority"):
        claim += ", going by the majority"
    text_only = view.text_only_recall(focus.k)
    return f"{claim}; the text alone gets {text_only.count:,.0f}." if text_only else f"{claim}."


def _of_attacks(focus: Focus) -> str:
    """Of what is deployed, under every threat and at every K."""
    if focus.loss:
        return _of_loss(focus.loss, focus.k)
    name = f"deployed {retriever_name(focus.view, focus.deployed)}"
    if focus.doubt:
        queries = counted(len(focus.doubt.doubted()), "query", "queries")
        return f"An attack seemed to break the {name} for {queries}, but that is unconfirmed."
    if not any(trial.broken().total for trial in focus.on_deployed):
        return f"The {name} was not put to the test."
    if untried := {query for trial in focus.on_deployed for query in trial.untried()}:
        queries = counted(len(untried), "query", "queries")
        return f"No attack broke the {name}, but some were not tried, on {queries}."
    return f"No attack broke the {name}, though a stronger one might."


def _of_loss(trial: Trial, k: int) -> str:
    size = trial.telling_size()
    cause = f"A change of {change_size(trial, size)}" if trial.in_steps else capital(threat_words(trial.threat).changes)
    if trial.goal != "evict":
        cause += f" ({GOALS[trial.goal]})"
    deed = f"{cause} broke the deployed {retriever_name(trial.view, trial.retriever)}"
    if trial.k != k:
        deed += f" in {top(trial.k)}"
    if not (lost := trial.broken(size)).count:
        return f"{deed} for a query that was attacked for being weak."
    return f"{deed} for {lost.in_words()} attacked queries that it had right."
