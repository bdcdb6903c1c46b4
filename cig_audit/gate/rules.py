"""What a gate asks of a run. Each field is a flag of `gate`, and a key of a [[gate]] table."""

from pathlib import Path
from typing import Any, Self

from pydantic import model_validator

from cig_audit.settings.reading import anchored, given, read_toml, validated
from cig_audit.settings.run import Offset
from cig_core.errors import InputError
from cig_core.options import Options, option

BASELINE_KEYS = ("baseline", "significance", "allow_other_gallery")


def _share(text: str) -> Any:
    return option(None, text, heading="Thresholds, from 0 to 1", ge=0, le=1)


class Rule(Options):
    k: int | None = option(None, "The K of top K.", heading="Which results")
    radius: float | None = option(None, "The ℓ2 size of the attacker's change.", ge=0)
    steps: float | None = option(
        None, "In place of --radius: how many 8-bit steps each value of the upload may move.", ge=0
    )
    sigma: float | None = option(None, "Needed if the run has several.")
    offset: Offset | None = option(None, "Needed if the run has several.")
    method: str | None = option(
        None, "One of the run's methods, such as served. Default: that of the deployed retriever."
    )
    threat: str | None = option(None, "Of the attacks to judge: pixels, upload, everyday, text or gallery.")
    variant: tuple[str, ...] = option(
        (), "Only these of the threat's variants, such as everyday's jpeg and blur. Default: all."
    )
    scope: str = option("gallery", "gallery, or subset for CIRR's subsets.")

    min_certified_recall: float | None = _share("Queries certified at that size.")
    min_attacked_recall: float | None = _share("The deployed retriever's recall under attack at that size.")
    min_clean_recall: float | None = _share("Its recall with no attacker.")
    min_certified_stability: float | None = _share(
        "Of queries with no target: those certified to return the plain retriever's first result."
    )
    min_attacked_stability: float | None = _share("Those that still return it under attack.")
    min_clean_stability: float | None = _share("Those that return it with no attacker.")
    max_abstention: float | None = _share("The abstention ratio.")

    baseline: Path | None = option(
        None,
        "An earlier run. Fails if significantly fewer queries are certified, or withstand attack.",
        heading="Baseline",
    )
    significance: float = option(0.05, "The level of that test.", gt=0, lt=1)
    allow_other_gallery: bool = option(False, "Compare though items were added, removed or changed.")

    lower_limit: bool = option(
        False, "Judge the worse end of each 95% interval, not the share itself.", heading="Judging"
    )
    allow_conditional: bool = option(False, "Accept conditional certificates.")
    allow_missing_targets: bool = option(False, "Accept that queries with no target are left out of recall.")
    allow_trained_on: bool = option(False, "Accept queries whose picture the student was trained on.")

    def least(self, measure: str) -> dict[str, float]:
        """The thresholds on a measure (certified, attacked or clean), by what they count: recall or stability."""
        found = {word: getattr(self, f"min_{measure}_{word}") for word in ("recall", "stability")}
        return {word: value for word, value in found.items() if value is not None}

    def counts(self, word: str) -> bool:
        """Whether it has a threshold on recall, or on stability."""
        return any(word in self.least(measure) for measure in ("certified", "attacked", "clean"))

    @property
    def has_size(self) -> bool:
        return self.radius is not None or self.steps is not None

    @model_validator(mode="after")
    def _asks_something(self) -> Self:
        if not (self.counts("recall") or self.counts("stability") or self.baseline or self.max_abstention is not None):
            raise ValueError("a rule needs a threshold such as --min-certified-recall, or --baseline")
        if self.radius is not None and self.steps is not None:
            raise ValueError("give --radius or --steps, not both")
        of_attacks = self.least("attacked") or self.baseline
        if self.threat and not of_attacks:
            raise ValueError("--threat needs --min-attacked-recall or --baseline; certificates do not depend on it")
        if self.variant and not self.threat:
            raise ValueError("--variant needs --threat")
        if not self.has_size and (self.least("certified") or (of_attacks and not self.threat)):
            raise ValueError("this rule needs --radius or --steps")
        return self


def read_rules(config: Path | None, flags: dict[str, Any]) -> list[Rule]:
    """Each [[gate]] of the file is a rule, and flags win in every one."""
    asked = given(flags)
    if config is None:
        return [validated(Rule, asked)]
    listed = read_toml(config).get("gate")
    listed = [listed] if isinstance(listed, dict) else listed
    if not listed or not isinstance(listed, list) or not all(isinstance(rule, dict) for rule in listed):
        raise InputError(f"{config} has no [[gate]] rules")
    if "radius" in asked or "steps" in asked:  # a size in either unit replaces the file's
        asked = {"radius": None, "steps": None} | asked
    rules = [anchored(Rule, rule, config.parent) | asked for rule in listed]
    if "baseline" in asked and any(map(_can_compare, rules)):
        rules = [rule if _can_compare(rule) else rule | {"baseline": None} for rule in rules]
    return [validated(Rule, rule, f"{config.name}, [[gate]]: ") for rule in rules]


def _can_compare(rule: dict[str, Any]) -> bool:
    """A baseline is compared at a size or under a threat. A rule on clean recall alone has neither."""
    return any(rule.get(key) is not None for key in ("radius", "steps", "threat"))
