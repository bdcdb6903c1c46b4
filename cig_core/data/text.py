"""From a user's file to its text, and from a text to what a model reads."""

import unicodedata
from pathlib import Path

import webencodings

from cig_core.errors import InputError, reading

MAX_BYTES = 256 * 2**20

_REMEDY = "save it as UTF-8, or for a queries file give its --encoding, such as cp1252"


def prepared(text: str) -> str:
    """A query's text as a model reads it: normalised, and with no blank at either end. This is idempotent."""
    return normalised(text).strip()


def normalised(text: str) -> str:
    """Without what pasting adds: no-break spaces, and accents that are apart from their letters."""
    return unicodedata.normalize("NFC", text).replace("\xa0", " ")


def read_text(path: Path) -> str:
    return decode(path, read_bytes(path))


def read_bytes(path: Path) -> bytes:
    with reading(path):
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path}: is larger than {MAX_BYTES >> 20} MB; split it")
        return path.read_bytes()


def decode(path: Path, data: bytes, encoding: str | None = None) -> str:
    """With no `encoding`: UTF-8, or UTF-16 that begins with its byte order mark. No code page is guessed."""
    try:
        text = data.decode(encoding) if encoding else webencodings.decode(data, "utf-8", "strict")[0]
    except LookupError as error:
        raise InputError(f'unknown encoding "{encoding}"') from error
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: not {encoding or 'UTF-8'} text; {_REMEDY}") from error
    if "\0" in text[:4]:  # as in UTF-16 without its mark, which passes for UTF-8
        raise InputError(f"{path}: not {encoding or 'UTF-8'} text, since it begins with zero bytes; {_REMEDY}")
    return text.lstrip("\ufeff").rstrip("\x1a")
