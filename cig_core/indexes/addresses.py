"""Tells a database's address from a file's path, without loading a driver."""

import re
from urllib.parse import unquote

_SCHEME = re.compile(r"postgres(ql)?(\+\w+)?://")  # SQLAlchemy's addresses name their driver after a +


def is_database(location: object) -> bool:
    return isinstance(location, str) and _SCHEME.match(location) is not None


def for_libpq(address: str) -> str:
    return _SCHEME.sub("postgresql://", address, count=1)


def holds_password(address: str) -> bool:
    return re.search(r"^[^:]*://[^@?]*:.*@|[?&]\w*(password|secret|_key)=", unquote(address)) is not None
