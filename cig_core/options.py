"""Settings that are both a flag and a key of audit.toml. Each field declares how the program must treat it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel, ConfigDict, Field
from pydantic.fields import FieldInfo


class Options(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


@dataclass(frozen=True)
class Need:
    """What a command's other settings must be, for a setting to have any effect."""

    words: str  # they follow "without"
    is_met: Callable[[Mapping[str, Any]], Any]  # of all the settings, by their flat keys


@dataclass(frozen=True)
class Role:
    heading: str  # in --help-all, of this setting and of those that follow it with none of their own
    may_change: bool  # a run may be resumed with another value
    is_location: bool  # it may name a file or folder, which a hash of its content stands for
    needs: Need


_NOTHING = Need("", lambda given: True)


def option(
    default: Any, text: str, *, heading: str = "", may_change: bool = False, needs: Need = _NOTHING, **limits: Any
) -> Any:
    """`may_change` is for what cannot change a result beyond rounding."""
    field = Field(default=default, description=text, **limits)
    field.metadata.append(Role(heading, may_change, is_location=False, needs=needs))
    return field


def location(default: Any, text: str, *, heading: str = "", needs: Need = _NOTHING) -> Any:
    """An input that may move between a run and its resumption, its check or its serving. Its content must be hashed."""
    field = Field(default=default, description=text)
    field.metadata.append(Role(heading, may_change=True, is_location=True, needs=needs))
    return field


def role(field: FieldInfo) -> Role:
    return next(each for each in field.metadata if isinstance(each, Role))
