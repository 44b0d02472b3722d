import shutil

import pytest
from office import build_office, serving

OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    assert program, "These tests need Chromium on the PATH."
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=OFFLINE)


@pytest.fixture(scope="session")
def shared_office(built_once):
    """For tests that change nothing."""
    return built_once(build_office)


@pytest.fixture(scope="module")
def shared_console(shared_office):
    with serving(shared_office) as client:
        yield client


@pytest.fixture
def office(built):
    return built(build_office)


@pytest.fixture
def console(office):
    with serving(office) as client:
        yield client


@pytest.fixture
def proxy(office):
    with serving(office, proxy=True) as client:
        yield client
