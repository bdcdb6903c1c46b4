"""The figures of the first screen: one K and one attack, and how each retriever fares at each size of change.

The headline, the table, the chart and the advice all read them here, so they cannot disagree."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from math import inf
from statistics import median

from reports.measures.attacks import Trial, all_trials, select_trials
from reports.measures.numbers import Share, counted, floor, reaching
from reports.measures.views import PLAIN, RetrieverKey, SmoothingKey, View, step_size
from reports.wording import capital, joined, retriever_name, steps_of, threat_words, top, wanted_result

_COLUMNS = 3  # sizes in the table
_STEPS_WITH_NO_ATTACK = 8
_NOT_TRIED = Share(0, 0)


@dataclass(frozen=True)
class Cell:
    """The queries that keep their result."""

    share: Share = _NOT_TRIED
    doubts: str = ""  # of those that count as lost without a confirmed win

    @classmethod
    def under(cls, trial: Trial, size: float) -> "Cell":
        counts = Counter(trial.standings(size).values())
        if counts["not tried"] and counts.keys() <= {"not tried", "wrong"}:
            return cls()
        doubts = (f"{counts[each]:,} {each}" for each in ("unconfirmed", "not tried") if counts[each])
        return cls(trial.left(size), ", ".join(doubts))

    @property
    def count(self) -> str:
        return replace(self.share, untried=0).in_words() if self.share.total else "not tried"

    @property
    def remark(self) -> str:
        left_out = f"{self.share.untried:,} left out" if self.share.total and self.share.untried else ""
        return ", ".join(filter(None, (self.doubts, left_out)))

    def __str__(self) -> str:
        return f"{self.count} ({self.remark})" if self.remark else self.count


@dataclass(frozen=True)
class Blind:
    """The best that a retriever can do without looking at the picture, which no change to it can break."""

    name: str
    right: dict[str, bool]  # by query

    def share(self, view: View) -> Share:
        return Share.of((self.right[result.query.id] for result in view.results), view.untried)


@dataclass(frozen=True)
class Scorecard:
    view: View

    # What it is about.

    @cached_property
    def on_deployed(self) -> list[Trial]:
        """Every attack on what users reach, whether it ran or not."""
        return [trial for trial in all_trials(self.view) if trial.retriever in self.view.deployed]

    @cached_property
    def loss(self) -> Trial | None:
        """The attack that says most, of those that broke what is deployed."""
        return max((trial for trial in self.on_deployed if any(trial.wins())), key=self._weight, default=None)

    @cached_property
    def doubt(self) -> Trial | None:
        """The same, of those that only seemed to."""
        return max((trial for trial in self.on_deployed if trial.doubted()), key=self._weight, default=None)

    @cached_property
    def _contradiction(self) -> Trial | None:
        trials = all_trials(self.view)
        return next((each for each in trials if any(attack.contradicts for attack in each.records())), None)

    @property
    def _subject(self) -> Trial | None:
        return self._contradiction or self.loss or self.doubt

    @property
    def k(self) -> int:
        return self._subject.k if self._subject else max(self.view.ks)

    @property
    def smoothing(self) -> SmoothingKey | None:
        own = self._subject.retriever.smoothing if self._subject else None
        return own or next(iter(self.view.smoothings), None)

    @property
    def deployed(self) -> RetrieverKey:
        return next(each for each in self.view.deployed if each.smoothing in (None, self.smoothing))

    @property
    def defended(self) -> RetrieverKey | None:
        """What the certificates are about, unless there are none to believe."""
        if self.smoothing is None or not self.view.methods or self.view.run.discredited:
            return None
        return self.view.certified_by(self.view.method, self.smoothing)

    @cached_property
    def attack(self) -> Trial | None:
        """The attack on the picture under which the retrievers are compared."""
        found = [trial for trial in select_trials(self.view, k=self.k) if trial.in_steps]
        if self._subject in found:
            return self._subject
        return max(found, key=lambda trial: (trial.retriever == self.deployed, self._reach(trial)), default=None)

    @cached_property
    def attacked(self) -> dict[RetrieverKey, Trial]:
        """The retrievers that faced that very attack."""
        return {trial.retriever: trial for trial in self._alike(self.attack)} if self.attack else {}

    @cached_property
    def sample(self) -> View:
        """The queries that were drawn for it, or all if there was none."""
        if self.attack is None or not self.attack.sample:
            return self.view
        drawn = [self.view.results[i] for i in self.attack.sample]
        return replace(self.view, results=drawn, untried=self.attack.unattacked)

    def _alike(self, trial: Trial) -> Iterator[Trial]:
        """Equal ℓ2 budgets are unequal changes on inputs of two sizes."""
        same = select_trials(self.view, trial.threat, k=trial.k, norm=trial.norm)
        return (other for other in same if other.unit == trial.unit)

    def _reach(self, trial: Trial) -> tuple[int, int]:
        """Prefers the attack that most retrievers faced; then files; then the norm that the certificates are in."""
        in_l2 = bool(self.view.methods) and not self.view.covers_uploads
        norms = ("linf", "l2", "steps") if in_l2 else ("l2", "linf", "steps")
        kinds = {other.retriever.kind for other in self._alike(trial)}
        return len(kinds), norms.index(trial.norm) if trial.in_steps else 0

    def _weight(self, trial: Trial) -> tuple[object, ...]:
        at_its_k = self._contradiction is not None and trial.k == self._contradiction.k
        return at_its_k, trial.goal == "evict", trial.in_steps, trial.broken().count > 0, trial.k, self._reach(trial)

    # Sizes of change, in steps.

    @property
    def on_average(self) -> bool:
        """Whether sizes limit only the root mean square of a change (ℓ2), rather than each value (ℓ∞)."""
        return self.attack.norm == "l2" if self.attack else not self.view.covers_uploads

    @property
    def step(self) -> float:
        """In ℓ2."""
        return self.attack.unit if self.attack and self.on_average else step_size(self.view.run)

    @cached_property
    def budgets(self) -> list[float]:
        """The chart's sizes. Between an attack's budgets nothing was tried, so these are among them."""
        if self.attack and self.attack.norm != "steps":
            return self.attack.budgets
        if self.on_average:
            radii = [self.view.stop_radius] if self.view.stop_radius else self.view.run.provenance.budgets
            return [radius / self.step for radius in radii]
        most = int(max(self.attack.budgets)) if self.attack else _STEPS_WITH_NO_ATTACK
        return sorted({*(2**power for power in range(most.bit_length())), most})

    @cached_property
    def sizes(self) -> list[float]:
        """The table's: the smallest, the largest, and the first between them at which what is deployed broke.

        Where most certificates end below the smallest budget, their median gets a column."""
        budgets = self.budgets
        radii = self.certified_sizes(self.view, self.smoothing) if self.defended and self.smoothing else []
        if any(radii) and (typical := median(filter(None, radii))) < budgets[0] and not self.view.stop_radius:
            unit = self.step if self.on_average else 1
            budgets = [float(floor(unit * typical)) / unit, *budgets]
        if self.attack is None or len(budgets) <= _COLUMNS:
            return budgets[:_COLUMNS]
        smallest, *between, largest = budgets
        if smallest not in self.budgets and between[0] == 1 and max(radii) >= 1:  # the headline is about one step
            return [smallest, 1, largest]
        trial = self.attacked.get(self.deployed)
        first_loss = next((size for size in self.budgets if trial and trial.broken(size).count), None)
        middle = between[(len(between) - 1) // 2] if smallest in self.budgets else between[0]
        return [smallest, first_loss if first_loss in between else middle, largest]

    def size_name(self, size: float) -> str:
        return f"{steps_of(size)} (ℓ2 = {size * self.step:.4g})" if self.on_average else steps_of(size)

    @property
    def decided_up_to(self) -> float:
        """A run that stopped early says nothing of larger changes."""
        return (self.view.stop_radius or inf) / step_size(self.view.run)

    # The figures.

    def certified_sizes(self, view: View, smoothing: SmoothingKey) -> list[float]:
        """For each query that was tried, the largest size that is certified, in the attack's own norm."""
        if self.on_average:
            return [radius / step_size(view.run) for radius in view.radii(smoothing, self.k, view.method)]
        return view.radii_in_steps(smoothing, self.k, view.method)

    def certified(self, smoothing: SmoothingKey, size: float) -> Share:
        if size > self.decided_up_to:
            return _NOT_TRIED
        sizes = self.certified_sizes(self.view, smoothing)
        return Share.of(reaching(sizes, size), self.view.defended.untried)

    @cached_property
    def blind(self) -> Blind:
        """The text alone or, where no query has one that counts, the K items that most queries want."""
        view = self.view
        if flags := view.text_only_flags(self.k):
            return Blind("the text alone", {result.query.id: flags[i] for i, result in enumerate(view.results)})
        missed = {result.query.id: view.wanted_items(result) for result in view.results}
        right = dict.fromkeys(missed, False)
        for _ in range(self.k):
            for item, _ in Counter(item for items in missed.values() for item in items).most_common(1):
                right |= {query: True for query, items in missed.items() if item in items}
                missed = {query: items for query, items in missed.items() if not right[query]}
        return Blind("the best fixed list", right)

    @cached_property
    def rows(self) -> dict[str, list[Cell]]:
        """By retriever: its cell with no attacker, and then the attacked and the certified one at each size."""
        view = self.view
        defended = [view.certified_by(view.method, each) for each in view.smoothings] if self.defended else []
        retrievers = [PLAIN, *defended, *view.deployed, *self.attacked]
        rows = {capital(retriever_name(view, each)): self._row(each, each in defended) for each in retrievers}
        # Each of its cells counts the queries of the cells above it.
        columns = [view, *[self.sample, view.defended] * len(self.sizes)]
        return rows | {capital(self.blind.name): [Cell(self.blind.share(queries)) for queries in columns]}

    def _row(self, retriever: RetrieverKey, is_certified: bool) -> list[Cell]:
        trial, smoothing = self.attacked.get(retriever), retriever.smoothing
        cells = [Cell(self.view.clean_recall(retriever, self.k))]
        for size in self.sizes:
            cells.append(Cell.under(trial, size) if trial and size in self.budgets else Cell())
            cells.append(Cell(self.certified(smoothing, size)) if is_certified and smoothing else Cell())
        return cells

    # What stands around the table.

    @property
    def caption(self) -> str:
        view = self.view
        sentences = [f"Each cell counts the queries that keep {wanted_result(view)} in {top(self.k)}."]
        if self.attack:
            sentences.append(threat_words(self.attack.threat).attacker)
        if len(self.sample.results) < len(view.results):
            sentences.append(f"The attack was given {len(self.sample.results):,} of the queries, drawn at random.")
        if view.run.cut_short:
            sentences.append("Queries that the time limit left out are no part of any count.")
        sentences.append("A step is the least that a picture file can change: one level in 255.")
        if self.on_average:
            sentences.append("Here a size limits the average change over all pixels (root mean square).")
        else:
            sentences.append("Every pixel may move that many steps.")
        return " ".join(sentences)

    @property
    def retrievers_in_words(self) -> str:
        view, provenance = self.view, self.view.run.provenance
        sentences = [f"The plain retriever is {provenance.retriever}, over {provenance.gallery_size:,} items."]
        if other := self.defended or (self.deployed if self.deployed != PLAIN else None):
            sentences.append(f"The {retriever_name(view, other)} is {view.run.pipeline(other.kind).words}.")
            if self.defended and view.run.sampled:
                smoothing = f"{view.label(self.smoothing)}, with the {view.method} method"
                sentences.append(f"It is certified by randomized smoothing at {smoothing}.")
            if self.defended and view.method in view.methods_for("majority"):
                sentences.append("Its certificates are about the majority of those copies.")
            if provenance.guard:
                sentences.append(f"The guard's model is {provenance.guard}.")
            sentences.append(f"The {retriever_name(view, self.deployed)} is judged as the one that is deployed.")
        if provenance.weights == "demo":
            sentences.append("The demo model is small, and says nothing about published models.")
        return " ".join(sentences)

    @property
    def certificates_attacked(self) -> str:
        """How many certificates an attack put to the test, and how many of those it beat."""
        view, smoothing = self.view, self.smoothing
        if smoothing is None or not view.methods:
            return ""
        retriever = view.certified_by(view.method, smoothing)
        certified = {row.query for row in view.certificates(smoothing, self.k, view.method) if row and row.radius}
        attacks = [attack for trial in all_trials(self.view) if trial.k == self.k for attack in trial.records()]
        fell = {attack.query for attack in attacks if attack.contradicts}
        tried = {
            result.query.id
            for trial in select_trials(self.view, retriever=retriever, k=self.k)
            for i, result in enumerate(view.results)
            if trial.in_steps and trial.standing(i, 0) != "not tried"
        }
        if not certified | fell:
            return "There was no certificate to attack."
        if not (tested := (certified & tried) | fell):
            return f"No attack tested the {counted(len(certified), 'certificate')}."
        of_all = counted(len(certified | fell), "certificate")
        return f"Attacks tested {len(tested):,} of the {of_all}, and {len(fell) or 'none'} fell."

    @property
    def other_losses(self) -> str:
        """The threats that broke what is deployed, and that neither the table nor the headline is about."""
        shown = {trial.threat for trial in (self.attack, self.loss) if trial}
        threats = dict.fromkeys(trial.threat for trial in self.on_deployed if any(trial.wins()))
        others = [threat_words(threat).changes for threat in threats if threat not in shown]
        return f"The findings also show wins by {joined(others)}." if others else ""
