import re
from datetime import timedelta
from urllib.parse import parse_qsl, urlsplit

import pytest
from office import CRM, MARKUP, ODD_KEY, SECRETS, serving

from forge_dagster import load_definitions
from forge_dagster.store.records import now

MENU = ["/", "/reviews", "/conflicts", "/rejects", "/decisions", "/search", "/search?q=a", "/ontology", "/lineage"]


def crawl(client):
    """Every page that links lead to. Of those that differ only in their times, or in a lineage's column, one."""
    waiting, seen = [*MENU, "/rejects?of=quarantine"], set()
    for link in waiting:
        query = dict(parse_qsl(urlsplit(link).query))
        subject = (
            () if link.startswith("/lineage") or "known_at" in query else map(query.get, ("key", "property", "of"))
        )
        is_dull = link.startswith("/trace") and query["key"] not in ("P1", ODD_KEY)
        if not is_dull and (kind := (urlsplit(link).path, *sorted(query), *subject)) not in seen:
            seen.add(kind)
            page = client.get(link)
            waiting += page.links
            yield page


@pytest.fixture
def lived_in(office):
    """With corrected values, edits and reasons that quote secrets."""
    office.project.act("rename", "P1", {"to": "Zorba Hush"}, reason="Quux said so")
    office.edit("crm.csv", "Quuxley Berg", "Quuxley Burg").build()
    office.project.reject_match("Person", "crm:3", "web:2", reason=f"hush {MARKUP}")
    return office


@pytest.mark.slow
def test_no_page_takes_data_for_markup_or_loads_from_elsewhere(lived_in, console):
    pages = list(crawl(console))
    assert len(pages) > 40
    assert {secret for page in pages for secret in SECRETS if secret in page.text.lower()} == set(SECRETS)
    assert sum(MARKUP in page.text for page in pages) > 4
    assert not {"i", "[onerror]", "[style]"} & {tag for page in pages for tag in page.tags}
    addresses = {found for page in pages for found in re.findall(r'(?:src|href|action)="(\w+://[^/"]*)', page.source)}
    assert addresses == {"http://127.0.0.1:3000"}


@pytest.mark.slow
@pytest.mark.parametrize("role", ["guest", "clerk"])
def test_no_page_shows_a_role_a_marked_value(lived_in, role):
    with serving(lived_in, role) as client:
        pages = list(crawl(client))
        assert "Nothing found" in client.get("/search", q="zorba").text
    assert len(pages) > 30
    for page in pages:
        assert not [secret for secret in SECRETS if secret in (page.source + page.text).lower()], page.url
    assert any("Sales" in page.text for page in pages) == (role == "clerk")


def test_every_page_of_an_empty_project_loads(scratch):
    with serving(scratch.write({"forge.yaml": "name: empty"})) as client:
        assert all(page.status == 200 for page in crawl(client))
        assert "Nothing has been built yet" in client.get("/").text


def test_an_object_page_shows_sources_losers_links_and_merges(shared_console):
    text = shared_console.get("/object/Person", key="P1").text
    assert "name Zorba Adler crm:1 Trace Z. Zorba lost web:3" in text
    assert "staff from Team T1 Sales" in text
    assert re.search("Merged crm:1 and web:3 .* a shared identifier.* email: hush1@x.org", text)
    assert "Its sources disagree about team" in text
    assert shared_console.get("/object/Person", key="web:3").text == text
    assert MARKUP in shared_console.get("/object/Person", key=ODD_KEY).text


def test_an_object_is_shown_at_another_valid_or_known_time(office, console):
    before = now()
    office.project.act("birthday", "P2", {"age": 42}, valid_from="2020-06-01")
    office.build()

    def age(**times):
        return re.search(r"age (\d+)", console.get("/object/Person", key="P2", **times).text)[1]

    assert (age(), age(valid_at="2020-05-31"), age(known_at=before.isoformat())) == ("42", "41", "41")
    assert age(known_at=now().date()) == "42"
    page = console.get("/object/Person", 404, key="P2", known_at=(before - timedelta(days=2)).date())
    assert ("There was no object type" in page.text, "Valid on" in page.text) == (True, True)
    assert "is not a time" in console.get("/object/Person", 404, key="P2", valid_at="soon").text


def test_a_value_leads_to_its_raw_row_and_transforms(office, console):
    text = console.get("/trace/Person", key="web:1", property="name").text
    assert "web.csv:2 1 Quuxley Berg" in text
    assert "trim(name)" in text
    office.edit("crm.csv", "Kiel", "Kehl").build()
    assert "crm.csv:4 2 P2 Quuxley Berg Kehl" in console.get("/trace/Person", key="P2", property="town").text


def test_lists_are_paged_and_searched(office, console):
    office.write({"crm.csv": CRM + "".join(f"{n},N{n:03},Name {n},Town {n % 2},,T2,1\n" for n in range(120))}).build()
    assert "51 to 100 of 123" in console.get("/objects/Person", page=2).text
    assert "101 to 123" in console.get("/objects/Person", page=9999).text
    assert "N119" in console.get("/objects/Person", q="town N11").text
    [every] = [link for link in console.get("/object/Team", key="T2").links if link.startswith("/links")]
    assert "1 to 50 of 120" in console.get(every).text
    assert "Person 120 Show all" in console.get("/search", q="NAME").text
    assert "Nothing found" in console.get("/search", q="%' OR 1=1 --").text


def test_rejected_rows_have_their_reasons(shared_console):
    assert re.search(r"crm:6 of crm age old \S", shared_console.get("/rejects").text)
    assert "web.csv:5 id x" in shared_console.get("/rejects", of="quarantine").text


def test_lineage_and_impact_are_drawn_in_one_graph(shared_console):
    page = shared_console.get("/lineage", dataset="signups", column="name")
    boxes = {
        name: float(x) for x, name in re.findall(r'translate\(([\d.]+).*?class="title"[^>]*>([^<]+)', page.source, re.S)
    }
    assert sorted(boxes, key=boxes.get) == ["web", "signups", "objects.Person"]
    assert "edge indirect" not in page.source
    assert "edge indirect" in shared_console.get("/lineage", dataset="signups", column="name", all=1).source


def test_dagster_and_the_console_link_to_each_other(office, console):
    office.edit(
        "forge.yaml", "name: office", f"name: office\nurls: {{console: '{console.url}', dagster: 'https://d.example/'}}"
    )
    assets = load_definitions(office.root).resolve_all_asset_specs()
    for spec in assets:
        page = console.get(spec.metadata["console"].url.removeprefix(console.url))
        assert f'"https://d.example/assets/{spec.key.to_user_string().removeprefix("raw/")}"' in page.source
    assert len(assets) == 10


@pytest.mark.parametrize(
    ("path", "status", "said"),
    [
        ("/nowhere", 404, "There is no such page"),
        ("/objects/Persn", 404, 'no object type "Persn"'),
        ("/object/Person", 400, 'This needs "key"'),
        ("/object/Person?key=P22", 404, 'Did you mean "P2"'),
        ("/object/Person?key=%00", 400, "no text can have"),
        ("/trace/Person?key=P1&property=nme", 400, 'Did you mean "name"'),
        ("/links/nothing?key=P1", 404, "There is no table"),
        ("/lineage?dataset=signup", 400, 'Did you mean "signups"'),
        ("/reviews?page=-1", 200, "Pair 1 of 2"),
    ],
)
def test_a_wrong_address_gets_a_page(shared_console, path, status, said):
    assert said in shared_console.get(path, status).text


def test_a_broken_project_is_named_and_recovers(office, console):
    console.get("/")
    office.edit("transforms/signups.sql", "trim(name)", "trim(nme)")
    assert "transforms/signups.sql:1" in console.get("/", 400).text
    office.edit("transforms/signups.sql", "nme", "name")
    console.get("/")


def test_a_conflict_that_ends_beyond_the_year_9999_is_shown(office, console):
    far = "valid_to: {sql: \"TIMESTAMP '9999-12-31 23:59:59'\", timezone: America/New_York}"
    office.edit("ontology/office.yaml", "reads: crm, key: id,", f"reads: crm, key: id, {far},").build()
    assert "until 10000-01-01" in console.get("/conflicts").text
    assert "10000-01-01" in console.get("/object/Person", key="P1").text
    console.get("/rejects")


def test_a_marked_file_name_is_masked(office):
    office.edit("ontology/office.yaml", "reads: crm,", "reads: raw.crm,").edit(
        "ontology/office.yaml",
        "email: email, town: town, team",
        "email: {sql: \"_file || '@x' || _line\"}, town: town, team",
    ).build()
    with serving(office, "guest") as client:
        assert "***:4" in client.get("/trace/Person", key="P2", property="town").text
    assert "crm.csv" not in str(office.project.query("SELECT path FROM forge.deliveries", role="guest").to_pylist())
