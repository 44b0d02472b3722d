"""In headless Chromium."""

from itertools import combinations

import pytest
from office import ODD_KEY, TOKEN
from playwright.sync_api import expect

pytestmark = pytest.mark.browser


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
    page.get_by_label("Reason", exact=True).press("Enter")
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


@pytest.mark.parametrize(
    ("keys", "armed", "recorded"),
    [
        ("cr", "Reject", [("reject", "")]),
        ("rcrc", "Confirm", [("confirm", "")]),
        ("crang her", "Confirm", [("confirm", "rang her")]),
        ("cs", "Skip", []),
    ],
)
def test_a_second_key_is_a_change_of_mind_and_no_reason(page, office, keys, armed, recorded):
    page.goto("/reviews")
    page.keyboard.type(keys)
    expect(page.locator(".armed")).to_contain_text(armed)
    press(page, "Enter")
    assert office.rows("SELECT kind, reason FROM forge.decisions") == recorded


def test_deciding_one_conflict_keeps_what_was_typed_for_another(page, office):
    office.edit("crm.csv", "3,P3,", "2,P2,Quuxley Berg,Kiel,hush2@x.org,T2,41\n3,P3,").build()
    page.goto("/conflicts")
    for number, reason in enumerate(["Moved", "Still to ask"]):
        card = page.locator(".card").nth(number)
        card.get_by_label("Reason").fill(reason)
        card.locator("[value=T2]").check()
    with page.expect_navigation():
        page.get_by_role("button", name="Choose").first.click()
    expect(page.get_by_label("Reason")).to_have_value("Still to ask")
    expect(page.locator("[value=T2]")).to_be_checked()


def test_a_list_is_filtered_sorted_and_downloaded(page):
    page.goto("/objects/Person")
    page.get_by_label("Property").select_option("age")
    page.get_by_label("Operator").select_option("is above")
    page.get_by_label("Value").fill("35")
    press(page, "Enter")
    for _ in range(2):
        page.locator(".list th").get_by_text("age").click()
    page.get_by_text("Columns").click()
    for name in ("name", "email", "team"):
        page.get_by_label(name, exact=True).uncheck()
    page.get_by_role("button", name="Show these").click()
    expect(page.locator(".list td")).to_have_text(["P3", "Ulm", "52", "P2", "Kiel", "41"])
    with page.expect_download() as download:
        page.get_by_label("Download as CSV").click()
    assert download.value.path().read_text("utf-8-sig") == "number,town,age\nP3,Ulm,52\nP2,Kiel,41\n"
    page.get_by_label("Remove the filter").click()
    expect(page.locator(".list tbody tr")).to_have_count(6)


def overlap(one, other):
    return all(
        one[start] < other[start] + other[size] and other[start] < one[start] + one[size]
        for start, size in (("x", "width"), ("y", "height"))
    )


def test_a_large_diagram_fits_its_frame_without_overlaps_and_can_be_zoomed_and_focused(page, office):
    documents = []
    for number in range(12):
        name, targets = f"T{number}", {"a": f"T{number // 2}", "b": f"T{(number + 5) % 12}"}
        references = "".join(f", {prop}: {{type: reference, to: {target}}}" for prop, target in targets.items())
        documents += [
            f"{{object: {name}, key: id, properties: {{id: {{type: text}}{references}}}}}",
            f"{{mapping: m, object: {name}, reads: teams, key: code, properties: {{id: code, a: code, b: code}}}}",
            f"{{link: belongs_{number}, between: [{targets['a']}, {name}], cardinality: one_to_many, via: {name}.a}}",
        ]
    office.write({"ontology/many.yaml": "\n---\n".join(documents)})
    page.goto("/ontology")
    canvas = page.locator(".canvas")

    def fits():
        return canvas.evaluate(
            "(frame) => frame.scrollWidth <= frame.clientWidth && frame.scrollHeight <= frame.clientHeight"
        )

    shapes = [each.bounding_box() for each in page.locator(".box > rect, .label").all()]
    assert (len(shapes), fits()) == (14 + 13, True)
    assert not any(overlap(*pair) for pair in combinations(shapes, 2))
    page.get_by_label("Zoom in").click()
    assert not fits()
    page.get_by_role("button", name="Fit").click()
    assert fits()
    with page.expect_navigation():
        page.locator("[data-name=T3] .title").click()
    assert set(page.locator(".box .title").all_text_contents()) == {"T1", "T3", "T6", "T7", "T8", "T10"}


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
    expect(page.get_by_role("status")).to_contain_text("in force")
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
def test_no_page_is_wider_than_its_window(page, office, width):
    office.project.confirm_match("Person", "crm:2", "web:1", reason="A long reason " * 5)
    page.set_viewport_size({"width": width, "height": 800})
    page.goto("/objects/Person")
    page.get_by_role("link", name=ODD_KEY).click()
    paths = [page.url, "/", "/conflicts", "/rejects", "/decisions", "/search?q=a", "/objects/Person", "/ontology"]
    for path in (*paths, "/lineage?dataset=crm", "/quality/Person", "/trace/Person?key=P1&property=town", "/reviews"):
        page.goto(path)
        assert page.evaluate("document.documentElement.scrollWidth") <= width, path
    right_record = page.locator(".compared").nth(1).bounding_box()
    assert right_record["x"] + right_record["width"] <= width
