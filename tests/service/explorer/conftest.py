import functools
import shutil

import pytest

from opserve_client import Client
from tests.service.explorer.pages import settle

CHROMIUM_NAMES = ("chromium", "chromium-browser", "google-chrome")


@pytest.fixture(scope="session")
def launch():
    from playwright.sync_api import sync_playwright  # Other suites are collected without it.

    path = next(filter(None, map(shutil.which, CHROMIUM_NAMES)), None)
    assert path, f"the browser tests need one of these on PATH: {', '.join(CHROMIUM_NAMES)}"
    with sync_playwright() as playwright:
        flags = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
        yield functools.partial(playwright.chromium.launch, executable_path=path, args=flags)


@pytest.fixture(scope="session")
def browser(launch):
    return launch()


@pytest.fixture
def visit(browser):
    """Open pages. The test fails if one throws, breaks its content policy, or asks another origin for anything."""
    contexts, faults = [], []

    def open_page(url, path="/", **options):
        contexts.append(browser.new_context(permissions=["clipboard-read", "clipboard-write"], **options))
        page = contexts[-1].new_page()
        page.on("pageerror", faults.append)
        page.on("console", lambda note: "Content Security Policy" in note.text and faults.append(note.text))
        page.on("request", lambda request: request.url.startswith(f"{url}/") or faults.append(request.url))
        page.on("response", lambda response: response.status == 404 and faults.append(response.url))
        page.goto(url + path)
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert not faults


@pytest.fixture
def page(visit, server_url):
    return settle(visit(server_url))


@pytest.fixture
def ops(server_url):
    with Client(server_url) as client:
        yield client
