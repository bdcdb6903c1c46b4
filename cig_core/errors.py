"""The kinds of failure that are not our own fault."""

import difflib
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

_MOST_LISTED = 100
_HUBS_REFUSALS = {
    "GatedRepoError": "it is gated: accept its terms on the Hugging Face hub, and set HF_TOKEN to that account's token",
    "RepositoryNotFoundError": "the Hugging Face hub has no such model, or it is private: check the name and HF_TOKEN",
    "LocalEntryNotFoundError": "it is not in the cache, and could not be downloaded from the Hugging Face hub ({})",
}


class InputError(ValueError):
    """A setting, file or model that cannot be audited as given. The message names the cause and the remedy."""


class QueryError(RuntimeError):
    """One query could not be audited. The run goes on, and the query counts as not certified."""


class PictureError(QueryError):
    """A failure that the picture can cause, unlike an outage. In a vote it costs only that copy's vote."""


class NoDirectionError(PictureError):
    """An embedding is zero, NaN or infinite."""


class RunError(RuntimeError):
    """The work was cut short, as by a full disk. What was saved before is intact."""


class OutOfTime(Exception):
    """The deadline of --time-limit has passed."""


def did_you_mean(name: str, known: Iterable[str]) -> str:
    near = difflib.get_close_matches(name, list(known), n=1, cutoff=0.7)
    return f' (did you mean "{near[0]}"?)' if near else ""


def some_of(names: Sequence[str], most: int = 5) -> str:
    """The first few, for a message."""
    listed = ", ".join(names[:most])
    return f"{listed} and {len(names) - most:,} more" if len(names) > most else listed


def in_brief(error: Exception) -> str:
    """A library's message, which may list every weight of a model, cut to a few lines."""
    return textwrap.shorten(_hubs_refusal(error) or str(error) or type(error).__name__, 500, placeholder=" ...")


def _hubs_refusal(error: BaseException | None) -> str | None:
    """Each library wraps the hub's errors in its own, and most of them then blame the name or the connection."""
    while error is not None:
        behind = error.__cause__ or error.__context__
        if (kind := type(error).__name__) in _HUBS_REFUSALS:
            return _HUBS_REFUSALS[kind].format(behind or error)
        error = behind
    return None


@contextmanager
def refusing(problem: str) -> Iterator[None]:
    """The libraries raise many types for a failed download, a wrong checkpoint or a model of another kind."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{problem}: {in_brief(error)}") from error


@contextmanager
def reraising(caught: type[Exception], raised: type[Exception], context: str) -> Iterator[None]:
    """Where one kind of failure means another, as a query's does in a check of the user's model."""
    try:
        yield
    except caught as error:
        raise raised(f"{context}: {error}") from error


@contextmanager
def reading(path: object) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror})") from error


def refuse(problems: Sequence[str]) -> None:
    """Raise one error that lists every problem, if there are any."""
    if len(problems) == 1:
        raise InputError(problems[0])
    if problems:
        lines = [f"{len(problems)} problems:", *problems[:_MOST_LISTED]]
        if len(problems) > _MOST_LISTED:
            lines.append(f"... and {len(problems) - _MOST_LISTED} more")
        raise InputError("\n  ".join(lines))
