"""The system's Chromium, which `make test` installs."""

import os
import shutil
from contextlib import contextmanager

from playwright.sync_api import sync_playwright

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


@contextmanager
def chromium():
    on_path = filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome")))
    found = os.environ.get("CHROMIUM") or next(on_path, None)
    assert found, "these tests need Chromium; `make test` installs it"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=found, args=QUIET)
