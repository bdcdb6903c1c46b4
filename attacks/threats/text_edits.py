"""Small edits of a text, after which a person would still read the same request."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

_KEYBOARD = ("qwertyuiop", "asdfghjkl", "zxcvbnm")
# Cyrillic letters, but for the digit and the capital that pass for an l.
_LOOK_ALIKES = dict(zip("acepsxyijoABCEHKMOPTXlI", "асерѕхуіјоАВСЕНКМОРТХ1l", strict=True))
_FILLERS = ("please", "the", "just", "really", "one", "some", "now", "thanks")  # they ask for nothing new


@dataclass(frozen=True)
class TextEdit:
    text: str  # after it
    kind: str


def single_edits(text: str) -> dict[str, list[TextEdit]]:
    """Every other text that one edit leads to, by the kind of edit."""
    kinds = {
        "a typing slip": _slips(text),
        "letter case": _cases(text),
        "a look-alike character": _look_alikes(text),
        "an added word": _added_words(text),
    }
    return {
        kind: [TextEdit(each, kind) for each in dict.fromkeys(texts) if each != text and each.strip()]
        for kind, texts in kinds.items()
    }


def _slips(text: str) -> Iterator[str]:
    """A letter is left out, doubled, swapped with the next, or missed for the key beside it."""
    for i, letter in enumerate(text):
        if letter.isalpha():
            before, after = text[:i], text[i + 1 :]
            yield before + after
            yield before + 2 * letter + after
            if after[:1].isalpha():
                yield before + after[0] + letter + after[1:]
            yield from (before + key + after for key in _keys_beside(letter))


def _keys_beside(letter: str) -> str:
    for row in _KEYBOARD:
        if (place := row.find(letter.lower())) >= 0:
            keys = row[max(0, place - 1) : place] + row[place + 1 : place + 2]
            return keys.upper() if letter.isupper() else keys
    return ""


def _cases(text: str) -> Iterator[str]:
    for word in re.finditer(r"\w+", text):
        for changed in (word[0].upper(), word[0].capitalize(), word[0].lower()):
            yield text[: word.start()] + changed + text[word.end() :]


def _look_alikes(text: str) -> Iterator[str]:
    return (text[:i] + _LOOK_ALIKES[each] + text[i + 1 :] for i, each in enumerate(text) if each in _LOOK_ALIKES)


def _added_words(text: str) -> Iterator[str]:
    for filler in _FILLERS:
        yield from (f"{text[: word.start()]}{filler} {text[word.start() :]}" for word in re.finditer(r"\S+", text))
        yield f"{text} {filler}"
