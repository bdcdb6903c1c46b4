"""Leaves word in a run's folder when `run FILE` could not take it up, so that a gate does not judge it as new."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from pydantic import BaseModel, ValidationError

from cig_audit.config.reading import read_toml
from cig_audit.storage.store import STORE, write_whole
from cig_core.credentials import redact
from cig_core.digests import digest
from cig_core.errors import InputError, RunError

_FILE = "refused.json"


class Refusal(BaseModel):
    config: str  # a digest of the file's settings
    reason: str


def config_digest(config: Path) -> str:
    return digest({key: value for key, value in read_toml(config).items() if key != "gate"})


@contextmanager
def refusals_kept(config: Path | None, folders: Sequence[Path]) -> Iterator[None]:
    """Word is left first and taken back on success, so that it also stands after a kill."""
    earlier = [folder for folder in folders if (folder / STORE).is_file()]

    def leave(reason: str) -> None:
        if config is not None:
            for folder in earlier:
                write_whole(folder / _FILE, Refusal(config=config_digest(config), reason=reason).model_dump_json())

    leave("it did not finish")
    try:
        yield
    except (InputError, RunError) as error:
        with suppress(RunError):
            leave(redact(str(error)))
        raise
    for folder in folders:
        (folder / _FILE).unlink(missing_ok=True)


def read_refusal(folder: Path) -> Refusal | None:
    path = folder / _FILE
    try:
        return Refusal.model_validate_json(path.read_bytes()) if path.exists() else None
    except (OSError, ValidationError) as error:
        raise InputError(f"{path} is damaged; run the audit's command again") from error
