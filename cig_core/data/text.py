"""From a user's file to its text."""

import json
import re
from pathlib import Path

from cig_core.errors import InputError

MAX_BYTES = 256 * 2**20

# What another code page looks like when it is read as Windows-1252: runs of accents, and signs inside words. Queries
# files hold too little prose for a statistical detector, which takes "más pequeño" for Central European.
_NOT_WESTERN = re.compile(r"\ufffd|[^\0-\x7f]{3}|[ÂÃ][^\0-\x7f]|[a-z][ŽŠŒŸƒ†‡ˆ‰˜‚„‹›§¿¹³±]")


def read_text(path: Path) -> str:
    return decode(path, read_bytes(path), None, [])


def read_bytes(path: Path) -> bytes:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path}: is larger than {MAX_BYTES >> 20} MB; split it")
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror})") from error


def decode(path: Path, data: bytes, encoding: str | None, notices: list[str]) -> str:
    """With no `encoding`: the form of Unicode that the first bytes show, or else Windows-1252, with a notice."""
    chosen = encoding or json.detect_encoding(data)
    try:
        return data.decode(chosen).lstrip("\ufeff").rstrip("\x1a")
    except LookupError as error:
        raise InputError(f'unknown encoding "{encoding}"') from error
    except UnicodeDecodeError as error:
        western = data.decode("cp1252", errors="replace")
        if encoding or chosen != "utf-8" or _NOT_WESTERN.search(western):
            line = data.count(b"\n", 0, error.start) + 1
            raise InputError(
                f"{path}, line {line}: not {chosen.removesuffix('-sig')} text; save it as UTF-8, or give --encoding"
            ) from error
    word = re.findall(r"\w*[^\0-\x7f]\w*", western)[0]
    notices.append(f'{path.name} is not UTF-8 and was read as Windows-1252 ("{word}"); --encoding changes that.')
    return western.rstrip("\x1a")
