from itertools import count

import pytest


@pytest.fixture(autouse=True)
def _seeded_entropy(monkeypatch):
    """Each request still gets noise of its own, but the same in every run of the tests."""
    entropy = count()
    monkeypatch.setattr("secrets.randbits", lambda bits: next(entropy))
