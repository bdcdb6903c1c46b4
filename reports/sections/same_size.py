"""The retrievers side by side, against changes of the same size, and what smoothing bought."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from reports.numbers import Share, floor, in_steps
from reports.sections.tables import Table
from reports.sections.wording import capital, retriever_name, top, wanted_result
from reports.statistics.attacks import PLAIN, RetrieverKey, Trial, Trials, certified_by, clean_recall
from reports.statistics.views import View, step_size

_WHOLE_STEPS = (1.0, 2.0, 4.0, 8.0)
_MOST_SIZES = 6


@dataclass(frozen=True)
class SameSize:
    view: View
    trials: Trials

    @property
    def k(self) -> int:
        return max(self.view.ks)

    @cached_property
    def by_l2(self) -> bool:
        """ℓ2 sizes compare only on one input, and matter less than attacks on the file itself."""
        run = self.view.run
        one_input = step_size(run) == step_size(run, smoothed=False) and not self.view.covers_uploads
        return one_input and not self.trials.select("upload")

    @cached_property
    def sizes(self) -> list[float]:
        """In steps."""
        view, step = self.view, step_size(self.view.run)
        sizes = [budget / step for budget in view.run.provenance.budgets] if self.by_l2 else list(_WHOLE_STEPS)
        if view.stop_radius:
            sizes = sorted({*sizes, view.stop_radius / step}) if self.by_l2 or view.stop_radius < step else sizes
        return sizes[:_MOST_SIZES]

    @property
    def smoothed(self) -> list[RetrieverKey]:
        """Those that the headline method is about, and any other that is deployed."""
        view = self.view
        found = [certified_by(view, view.method, smoothing) for smoothing in view.smoothings]
        if view.run.options.deployed != "plain":
            found += [RetrieverKey(view.run.options.deployed, smoothing) for smoothing in view.smoothings]
        measured = (each for each in dict.fromkeys(found) if any(view.rankings(each.smoothing)))
        return list(measured)

    def left(self, retriever: RetrieverKey, steps: float) -> Share | None:
        trial = self._trial(retriever)
        budget = trial.budget_for(steps) if trial else None
        return trial.left(budget) if trial and budget is not None else None

    def proved(self, retriever: RetrieverKey, steps: float) -> Share | None:
        view, smoothing = self.view, retriever.smoothing
        if smoothing is None or view.run.discredited or retriever != certified_by(view, view.method, smoothing):
            return None
        return view.proved_at(smoothing, self.k, view.method, steps)

    def table(self) -> Table:
        view, rows = self.view, []
        for retriever in (PLAIN, *self.smoothed):
            name, clean = capital(retriever_name(view, retriever)), _cell(clean_recall(view, retriever, self.k))
            left = [self.left(retriever, steps) for steps in self.sizes]
            proved = [self.proved(retriever, steps) for steps in self.sizes]
            if any(left) or not any(proved):
                trial = self._trial(retriever)
                start = _cell(trial.left(0)) if trial else clean
                rows.append([f"{name}, attacked", start, *(_cell(each, "not tried") for each in left)])
            if any(proved):
                rows.append([f"{name}, proved", clean, *(_cell(each, "not decided") for each in proved)])
        if text_only := view.text_only_recall(self.k):
            rows.append(["The text alone, ignoring the picture", *[_cell(text_only)] * (1 + len(self.sizes))])
        columns = ["Retriever", "No attacker", *(in_steps(floor(steps)) for steps in self.sizes)]
        return Table("same-size", "At the same size", self._caption(), columns, rows)

    def conclusions(self) -> Iterator[str]:
        view = self.view
        for retriever in self.smoothed:
            name = retriever_name(view, retriever)
            before, after = (clean_recall(view, each, self.k) for each in (PLAIN, retriever))
            if view.word == "recall":
                yield (
                    f"With no attacker, the {name} is right for {after} of the queries, and the "
                    f"{retriever_name(view, PLAIN)} for {before}."
                )
            yield from self._against_plain(retriever, name)
            yield from self._against_text(retriever)

    def gain(self, retriever: RetrieverKey) -> tuple[float, float] | None:
        """The most by which its share exceeds the plain one's, and the size there. None if they were not compared."""
        gains = []
        for steps in self.sizes:
            plain, own = self.left(PLAIN, steps), self.left(retriever, steps) or self.proved(retriever, steps)
            if plain and own and plain.value is not None and own.value is not None:
                gains.append((own.value - plain.value, steps))
        return max(gains, key=lambda gain: gain[0], default=None)

    def buys_nothing(self) -> bool:
        gains = [self.gain(retriever) for retriever in self.smoothed]
        return bool(gains) and all(gain is not None and gain[0] <= 0 for gain in gains)

    def _against_plain(self, retriever: RetrieverKey, name: str) -> Iterator[str]:
        if (found := self.gain(retriever)) is None:
            return
        gain, steps = found
        plain_name = retriever_name(self.view, PLAIN)
        if gain <= 0:
            yield (
                f"Against these attacks, smoothing buys nothing: at no size tried did the {name} keep more queries "
                f"in {top(self.k)} than the {plain_name}."
            )
            return
        attacked = self.left(retriever, steps)
        own = f"kept {attacked.in_words()}" if attacked else f"is proved for {self.proved(retriever, steps)}"
        plain = self.left(PLAIN, steps)
        assert plain is not None
        yield (
            f"Smoothing gains most at {in_steps(floor(steps))}: the {name} {own}, where the {plain_name} kept "
            f"{plain.in_words()}."
        )

    def _against_text(self, retriever: RetrieverKey) -> Iterator[str]:
        text_only, proved = self.view.text_only_recall(self.k), self.proved(retriever, 1)
        if not text_only or not text_only.count or not proved:
            return
        if proved.count > text_only.count:
            yield f"At 1 step it is proved for {proved}, beyond the {text_only} that the text alone gets right."
        else:
            yield (
                f"At 1 step its proof buys nothing: it covers {proved}, and ignoring the picture, which no change to "
                f"the picture can hurt, gets {text_only} right."
            )

    def _trial(self, retriever: RetrieverKey) -> Trial | None:
        return self.trials.of_l2(retriever, self.k) if self.by_l2 else self.trials.in_whole_steps(retriever, self.k)

    def _caption(self) -> str:
        caption = f"Queries that keep {wanted_result(self.view)} in {top(self.k)}, by the size of the change. "
        if self.by_l2:
            caption += "A size is the average over the model's input (root mean square). "
        else:
            for retriever in (PLAIN, *self.smoothed):
                if (trial := self._trial(retriever)) and trial.norm == "l2":
                    caption += (
                        f"The {retriever_name(self.view, retriever)} faced a freer attacker, held to the next larger "
                        "size tried and only on average. "
                    )
        return caption + "Attacks count the attacked queries, and a stronger one could leave fewer. Proofs count all."


def _cell(share: Share | None, missing: str = "") -> str:
    return f"{share} ({share.in_words()})" if share and share.total else missing
