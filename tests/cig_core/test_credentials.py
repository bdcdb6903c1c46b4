"""Credentials are hidden, and nothing else is."""

import pytest

from cig_core.credentials import redact


@pytest.mark.parametrize(
    ("text", "secret"),
    [
        ("the service said swordfish-1", "swordfish"),
        ("https://ann:pw0@host/a", "pw0"),
        ("postgresql://ann:p@ssword@host/shop", "ssword"),
        ("https://host/a?sig=pw1", "pw1"),
        ("Bearer pw2", "pw2"),
        ("Bearer abcdefghijklmnop.", "abcdefgh"),
        ("{'Authorization': 'Bearer short'}", "short"),
        ("sent Basic YW5uOnB3", "YW5uOnB3"),
        ("{'api_key': 'pw3'}", "pw3"),
        ("X-Api-Key: letters", "letters"),
        ("host=db password=letters", "letters"),
    ],
)
def test_credentials_are_hidden(monkeypatch, text, secret):
    monkeypatch.setenv("SERVICE_TOKEN", "swordfish-1")
    hidden = redact(f"{text} but not this")
    assert secret not in hidden
    assert hidden.endswith("but not this")


@pytest.mark.parametrize(
    "text",
    [
        'reference "basic tee.png" is neither in the gallery nor a file',
        "Basic T-shirt 2.jpg: no such file",
        "ring bearer outfit and Bearer bag-12.jpeg",
        "/photos/top-secret: holds a broken image",
        "signature: no such folder",
        "photos/margaret/01.png",
    ],
)
def test_names_are_not(monkeypatch, text):
    monkeypatch.setenv("GIT_AUTHOR_NAME", "margaret")
    assert redact(text) == text
