"""What a gate asks of a run. Each field is a flag of `gate`, and a key of a [[gate]] table."""

from pathlib import Path
from typing import Any, Self

from pydantic import model_validator

from cig_audit.config.reading import anchored, read_toml, validated
from cig_audit.config.settings import Offset
from cig_core.errors import InputError
from cig_core.options import Options, option


def _share(text: str) -> Any:
    return option(None, "Thresholds, from 0 to 1", text, ge=0, le=1)


class Rule(Options):
    k: int | None = option(None, "Which results", "The K of top K.")
    radius: float | None = option(None, "Which results", "The ℓ2 size of the attacker's change.", ge=0)
    steps: float | None = option(
        None, "Which results", "In place of --radius: how many 8-bit steps each value of the upload may move.", ge=0
    )
    sigma: float | None = option(None, "Which results", "Needed if the run has several.")
    offset: Offset | None = option(None, "Which results", "Needed if the run has several.")
    method: str | None = option(
        None, "Which results", "One of the run's methods, such as served. Default: the one that its report leads with."
    )
    threat: str | None = option(
        None, "Which results", "For --min-attacked-recall: pixels, upload, everyday, text or gallery."
    )
    scope: str = option("gallery", "Which results", "gallery, or subset for CIRR's subsets.")

    min_certified_recall: float | None = _share("Queries certified at that size.")
    min_certified_stability: float | None = _share("The same, for queries with no target.")
    max_abstention: float | None = _share("The abstention ratio.")
    min_clean_recall: float | None = _share("The deployed retriever's recall with no attacker.")
    min_attacked_recall: float | None = _share("Recall under attack at that size.")

    lower_limit: bool = option(False, "Judging", "Judge the worse end of each 95% interval, not the share itself.")
    baseline: Path | None = option(
        None, "Judging", "An earlier run. Fails if significantly fewer queries are certified."
    )
    significance: float = option(0.05, "Judging", "The level of that test.", gt=0, lt=1)
    allow_conditional: bool = option(False, "Judging", "Accept conditional certificates.")
    allow_missing_targets: bool = option(False, "Judging", "Accept that queries with no target are left out of recall.")
    allow_trained_on: bool = option(False, "Judging", "Accept queries whose picture the student was trained on.")

    @property
    def of_certified_share(self) -> bool:
        return _any_given(self.min_certified_recall, self.min_certified_stability, self.baseline)

    @property
    def of_certificates(self) -> bool:
        return self.of_certified_share or self.max_abstention is not None

    @property
    def of_recall(self) -> bool:
        """Whether it has a threshold that counts only the queries with a target."""
        return _any_given(self.min_certified_recall, self.min_clean_recall, self.min_attacked_recall)

    @model_validator(mode="after")
    def _asks_something(self) -> Self:
        if not self.of_certificates and not self.of_recall:
            raise ValueError("a rule needs a threshold such as --min-certified-recall, or --baseline")
        if self.radius is not None and self.steps is not None:
            raise ValueError("give --radius or --steps, not both")
        if self.threat and self.min_attacked_recall is None:
            raise ValueError("--threat needs --min-attacked-recall; certificates do not depend on it")
        needs_size = self.of_certified_share or (self.min_attacked_recall is not None and not self.threat)
        if needs_size and not _any_given(self.radius, self.steps):
            raise ValueError("this rule needs --radius or --steps")
        return self


def _any_given(*values: object) -> bool:
    return any(value is not None for value in values)


def read_rules(config: Path | None, flags: dict[str, Any]) -> list[Rule]:
    """Each [[gate]] of the file is a rule, and flags win in every one."""
    given = {key: value for key, value in flags.items() if value is not None}
    if config is None:
        return [validated(Rule, given)]
    listed = read_toml(config).get("gate")
    listed = [listed] if isinstance(listed, dict) else listed
    if not listed or not isinstance(listed, list) or not all(isinstance(rule, dict) for rule in listed):
        raise InputError(f"{config} has no [[gate]] rules")
    if "radius" in given or "steps" in given:  # a size in either unit replaces the file's
        given = {"radius": None, "steps": None} | given
    return [
        validated(Rule, anchored(Rule, rule, config.parent) | given, f"{config.name}, [[gate]]: ") for rule in listed
    ]
