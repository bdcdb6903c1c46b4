"""Keeps credentials out of what is stored. Error messages from services are where they turn up.

The same messages name users' files, so a word such as "basic" or "secret" is not enough to hide what follows it.
"""

import base64
import os
import re

_HIDDEN = "[hidden]"
_SECRET_NAME = re.compile(
    r"(TOKEN|SECRET|PASS|PASSWD|PASSWORD|PASSPHRASE|KEY|CREDENTIAL|AUTH|AUTHORIZATION)S?(?![A-Z])", re.IGNORECASE
)
_SHORTEST = 6  # a shorter value, such as "true", is a switch
_KEY = r"(?:token|secret|password|api[-_]?key|signature)"
_WORD = r"[\w.~+/=-]"
_PATTERNS = (  # each keeps its first group
    r"(://)[^/\s]+(?=@)",  # user:password@host
    r"(://[^\s?]*\?)[^\s'\"]+",  # a URL's query
    rf"(authorization['\"]?\s*[=:,]\s*b?['\"]?(?:Bearer|Basic|Token) ){_WORD}+",
    # With no header around it, a token is told from a word by a digit or its length, and from a file by its suffix.
    rf"\b(Bearer )(?={_WORD}*\d|{_WORD}{{12}}){_WORD}++(?<!\.[a-z]{{3}})(?<!\.[a-z]{{4}})",
    rf"({_KEY}['\"]?\s*=\s*['\"]?)[^\s'\"&,]+",
    rf"((?<![\w/\\-])[\w-]*{_KEY}['\"]?\s*:\s*['\"]?)(?!no such |cannot be |holds no )[^\s'\"&,]+",  # not after a path
)


def redact(text: str) -> str:
    for name, value in os.environ.items():
        names_a_file = os.path.isabs(value) and os.path.exists(value)
        if _SECRET_NAME.search(name) and len(value) >= _SHORTEST and not names_a_file:
            text = text.replace(value, _HIDDEN)
    for pattern in _PATTERNS:
        text = re.sub(pattern, rf"\g<1>{_HIDDEN}", text, flags=re.IGNORECASE)
    return re.sub(r"\b(Basic )([a-z0-9+/]+=*)", _hide_if_login, text, flags=re.IGNORECASE | re.ASCII)


def _hide_if_login(found: re.Match[str]) -> str:
    """HTTP's Basic scheme is followed by "user:password" in base64."""
    try:
        login = base64.b64decode(found[2] + "==").decode()
    except ValueError:
        return found[0]
    return found[1] + _HIDDEN if ":" in login and login.isprintable() else found[0]
