"""In headless Chromium."""

import shutil

import pytest
from office import ODD_KEY, TOKEN
from playwright.sync_api import expect, sync_playwright

pytestmark = pytest.mark.browser
OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    assert program, "These tests need Chromium on the PATH."
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=OFFLINE)


@pytest.fixture
def page(browser, console):
    """It fails on a script's error, a breach of the content policy, a dialog, or a request to elsewhere."""
    faults = []
    with browser.new_context(base_url=console.url) as context:
        page = context.new_page()
        page.on("console", lambda message: faults.append(message.text))
        page.on("pageerror", lambda error: faults.append(error))
        page.on("dialog", lambda dialog: faults.append(dialog.dismiss()))
        page.on("request", lambda request: request.url.startswith(console.url) or faults.append(request.url))
        page.goto(f"/?token={TOKEN}")
        assert TOKEN not in page.url
        yield page
    assert faults == []


def press(page, key):
    with page.expect_navigation():
        page.keyboard.press(key)


def test_the_queue_by_keyboard_alone(page, office):
    page.goto("/reviews")
    expect(page.get_by_role("img", name="bits for").first).to_be_visible()
    press(page, "s")
    expect(page.get_by_text("Pair 2 of 2")).to_be_visible()
    press(page, "b")
    page.keyboard.type("r")
    page.keyboard.press("Escape")
    page.get_by_label("Reason").press("Enter")
    page.keyboard.press("Escape")
    page.keyboard.type("csure, as her bus pass shows")
    press(page, "Enter")
    expect(page.get_by_role("status")).to_contain_text("pending")
    page.keyboard.type("r")
    press(page, "Enter")
    expect(page.get_by_text("Nothing to review")).to_be_visible()
    press(page, "u")
    expect(page.get_by_text("Pair 1 of 1")).to_be_visible()
    assert office.rows("SELECT kind, reason, undone_by NOTNULL FROM forge.decisions ORDER BY id") == [
        ("confirm", "sure, as her bus pass shows", False),
        ("reject", "", True),
    ]


def test_a_conflict_by_keyboard_alone(page, office):
    page.goto("/conflicts")
    for key in ("Tab", "Enter"):
        page.keyboard.press(key)
    while not page.evaluate("document.activeElement.name === 'choice'"):
        page.keyboard.press("Tab")
    page.keyboard.press("ArrowDown")
    while not page.evaluate("document.activeElement.name === 'reason'"):
        page.keyboard.press("Tab")
    page.keyboard.type("Moved")
    press(page, "Enter")
    expect(page.get_by_role("status")).to_contain_text("Chose T2 as team of P1")


def test_from_a_search_to_an_action_its_history_and_a_raw_row(page, office):
    page.keyboard.type("/kiel")
    press(page, "Enter")
    page.get_by_role("link", name="P2").click()
    page.get_by_text("birthday", exact=True).click()
    page.get_by_label("age", exact=True).fill("42")
    page.get_by_label("Valid from").first.fill("2020-06-01")
    page.get_by_role("button", name="Run birthday").click()
    expect(page.get_by_role("status")).to_contain_text("pending")
    office.build()
    page.reload()
    age = page.locator(".values tr", has_text="age").first
    expect(age).to_contain_text("42")
    page.locator(".timeline a", has_text="41").click()
    expect(age).to_contain_text("41")
    page.get_by_role("link", name="Now").click()
    page.get_by_label("Valid on").fill("2019-01-01")
    page.get_by_role("button", name="Show").click()
    page.get_by_role("link", name="Trace age").click()
    expect(page.locator("td.used")).to_have_text("41")
    page.get_by_role("link", name="Lineage of age").click()
    page.locator(".diagram a", has_text="age").first.click()
    expect(page.locator(".diagram .chosen")).to_have_count(1)


@pytest.mark.parametrize("width", [1280, 400])
def test_no_page_is_wider_than_its_window(page, width):
    page.set_viewport_size({"width": width, "height": 800})
    page.goto("/objects/Person")
    page.get_by_role("link", name=ODD_KEY).click()
    for path in (page.url, "/", "/reviews", "/conflicts", "/rejects", "/ontology", "/lineage?dataset=crm"):
        page.goto(path)
        assert page.evaluate("document.documentElement.scrollWidth") <= width, path
