import re
from datetime import timedelta
from html import unescape
from urllib.parse import parse_qsl, urlsplit

import pytest
from office import CRM, MARKUP, ODD_KEY, OFFICE, SECRETS, serving
from things import declare, deliver

from forge_dagster import load_definitions
from forge_dagster.store.records import now

MENU = ["/", "/reviews", "/conflicts", "/rejects", "/decisions", "/search", "/search?q=a", "/ontology", "/lineage"]


def crawl(client):
    """Every page that links lead to. Of those that differ only in their times, or in a lineage's column, one."""
    waiting, seen = [*MENU, "/rejects?of=quarantine", "/decisions?q=p"], set()
    for link in waiting:
        query = dict(parse_qsl(urlsplit(link).query))
        subject = (
            () if link.startswith("/lineage") or "known_at" in query else map(query.get, ("key", "property", "of"))
        )
        is_dull = "format=xlsx" in link or (link.startswith("/trace") and query["key"] not in ("P1", ODD_KEY))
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
    tags = {tag for page in pages if "/download/" not in page.url for tag in page.tags}
    assert not {"i", "[onerror]", "[style]"} & tags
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


@pytest.mark.slow
def test_lists_are_paged_and_searched(office, console):
    office.write({"crm.csv": CRM + "".join(f"{n},N{n:03},Name {n},Town {n % 2},,T2,1\n" for n in range(120))}).build()
    assert "51 to 100 of 123" in console.get("/objects/Person", page=2).text
    assert "101 to 123" in console.get("/objects/Person", page=9999).text
    assert "N119" in console.get("/objects/Person", q="town N11").text
    [every] = [link for link in console.get("/object/Team", key="T2").links if link.startswith("/links")]
    assert "1 to 50 of 120" in console.get(every).text
    assert "Person 120 Show all" in console.get("/search", q="NAME").text
    assert "Nothing found" in console.get("/search", q="%' OR 1=1 --").text


def test_a_list_is_filtered_sorted_and_downloaded_as_it_is_shown(shared_console):
    page = shared_console.get("/objects/Person", property="age", operator="gte", value="30", order="-age")
    assert (re.findall(r"\bP\d", page.text), "age is at least 30" in page.text) == (["P3", "P2", "P1"], True)
    page = shared_console.get(page.url.removeprefix(shared_console.url), **{"show.number": "on", "show.town": "on"})
    assert "number town P3 Ulm P2 Kiel" in page.text
    [csv] = [link for link in page.links if "format=csv" in link]
    file = shared_console.session.get(shared_console.url + csv)
    assert file.content.decode("utf-8-sig").split() == ["number,town", "P3,Ulm", "P2,Kiel", "P1,Bonn"]
    assert file.headers["Content-Disposition"] == 'attachment; filename="Person.csv"'
    wrong = shared_console.get("/objects/Person", 400, property="age", operator="eq", value="old")
    assert ("no valid integer" in wrong.text, "/objects/Person" in wrong.links) == (True, True)


def test_a_reference_without_a_link_has_a_way_back(office, console):
    office.edit("ontology/office.yaml", "{link: staff,", "# ").build()
    page = console.get("/object/Team", key="T1")
    assert "Person with this team ../a b?&#<i> Quuxa Dorn P1 Zorba Adler" in page.text
    [every] = [link for link in page.links if "where=" in link]
    assert "Person 4" in console.get(every).text


@pytest.mark.slow
def test_history_stays_where_the_object_is_absent_and_leads_to_the_value_that_was_clicked(scratch):
    ontology = """
        {object: P, key: id, properties: {id: {type: text}, v: {type: text}}}
        ---
        {mapping: s, object: P, reads: s, key: id, valid_from: since, valid_to: until, properties: {id: id, v: v}}
        """
    rows = "id,v,since,until a,{},2020-01-01,2021-01-01 a,later,2021-01-01,"
    declare(scratch, ontology, s="id,v,since,until b,other,,").build()
    before = now().isoformat()
    deliver(scratch, s=rows.format("typo")).build()
    deliver(scratch, s=rows.format("mended")).build()
    with serving(scratch) as client:
        for status, times in [(200, {"valid_at": "2019-01-01"}), (404, {"known_at": before})]:
            assert re.search("History .* mended .* later", client.get("/object/P", status, key="a", **times).text)
        table = client.get("/object/P", key="a").source.split("Known earlier")[1]
        assert "v typo s:a" in client.get(unescape(re.search('href="([^"]+)', table)[1])).text


@pytest.mark.slow
def test_a_trace_names_every_file_pages_its_rows_and_shows_lookup_cells(scratch):
    files = {
        "1.csv": "id,n\n" + "a,1\n" * 30,
        "2.csv": "id,n\n" + "a,2\n" * 3,
        "transforms/rates.csv": "id,rate\nb,5\na,7\n",
        "transforms/sums.sql": "SELECT id, sum(n * rate::INT) AS total FROM s JOIN rates USING (id) GROUP BY id",
        "ontology/p.yaml": """
            {object: P, key: id, properties: {id: {type: text}, total: {type: integer}}}
            ---
            {mapping: m, object: P, reads: sums, key: id, properties: {id: id, total: total}}
            """,
    }
    scratch.source("path: '*.csv', columns: {n: integer}", files).build()
    before = now().isoformat()
    scratch.write({"2.csv": "id,n\na,9\n"}).build()
    with serving(scratch) as client:
        page = client.get("/trace/P", key="a", property="total", known_at=before)
        assert re.search(r"33 rows of s 1.csv 30 rows · delivery 1, arrived \S+ \S+ UTC 2.csv 3 rows", page.text)
        assert (page.text.count("has changed since"), "transforms/rates.csv:3 a 7" in page.text) == (1, True)
        [second] = [link for link in page.links if "page=2" in link]
        assert re.search("1.csv:22 .* 2.csv:4 a 2 21 to 33 of 33", client.get(second).text)
        [one_file] = [link for link in page.links if "delivery=2" in link]
        assert re.findall(r"\d.csv:\d+", client.get(one_file).text) == ["2.csv:2", "2.csv:3", "2.csv:4"]


@pytest.mark.slow
def test_each_rejected_row_has_its_place_and_next_step_and_leaves_when_corrected(office, console):
    page = console.get("/rejects")
    assert re.search(r"crm.csv:8 delivery 1 Person crm:6 of crm .* age old \S.* deliver a new export", page.text)
    [row] = [link for link in page.links if link.startswith("/rejects/") and "age" in link]
    assert "crm.csv:8 6 P6 Zorbo Falk" in console.get(row).text
    assert re.search("web.csv:5 delivery 1 web id x .* the same name", console.get("/rejects", of="quarantine").text)

    office.edit("web.csv", "x,Quux", "4,Quux").write({"teams.csv": "code,title\nT1,Sales,more\n"}).build(ok=False)
    assert "Nothing was rejected" in console.get("/rejects", of="quarantine").text
    assert re.search("teams.csv:2 teams .* No row of this file", console.get("/rejects", of="files").text)
    office.write({"teams.csv": OFFICE["teams.csv"]}).build()
    assert "Nothing was rejected" in console.get("/rejects", of="files").text


def test_an_unreadable_row_leaves_when_its_key_comes_again(scratch):
    settings = "path: '*.csv', key: id, columns: {id: integer, n: integer}, on_invalid: quarantine"
    scratch.source(settings, {"1.csv": "id,n\n1,one\n2,two\n3,3\n4,4,4\n"}).build()
    scratch.write({"2.csv": "id,n\n1,1\n"}).build()
    with serving(scratch) as client:
        text = client.get("/rejects").text
    assert (re.findall(r"1.csv:\d", text), "with the same id" in text) == (["1.csv:3", "1.csv:5"], True)


def arrows(page):
    return set(re.findall(r'data-source="([^"]+)" \S+ data-target="([^"]+)"', page.source))


def test_lineage_and_impact_are_drawn_in_one_graph(shared_console):
    page = shared_console.get("/lineage", dataset="signups", column="name")
    assert arrows(page) == {("web", "signups"), ("signups", "objects.Person")}
    assert "edge indirect" not in page.source
    assert "edge indirect" in shared_console.get("/lineage", dataset="signups", column="name", all=1).source
    assert arrows(shared_console.get("/lineage", dataset="web", column="name", steps=1)) == {("web", "signups")}


def test_the_lineage_page_shows_descriptions_and_tags(office, console):
    documented = "{description: By town., view: true, key: town, tags: [growth], descriptions: {N: '<b>How many.'}}"
    tally = "SELECT town, count(*) AS n FROM signups GROUP BY town"
    office.write({"transforms/tally.sql": tally, "transforms/tally.yaml": documented}).build()
    assert "Person" in console.get("/").text
    page = console.get("/lineage", dataset="tally")
    assert all(text in page.text for text in ("By town.", "growth", "<b>How many."))
    assert "How many" not in console.get("/lineage", dataset="tally", column="town").text


def test_the_lineage_of_a_count_shows_the_dataset_that_is_counted(office, console):
    tally = "SELECT town, count(*) AS n, 1 AS one FROM signups GROUP BY town"
    office.write({"transforms/tally.sql": tally, "transforms/top.sql": "SELECT max(n) AS most FROM tally"})
    page = console.get("/lineage", dataset="top", column="most")
    assert (arrows(page), "Counts the rows of signups" in page.text) == ({("signups", "tally"), ("tally", "top")}, True)
    assert "Counts the rows" not in console.get("/lineage", dataset="tally", column="one").text


@pytest.mark.slow
def test_a_masked_property_of_a_link_is_shown_as_masked(office):
    link = """
        {link: knows, between: [Person, Person], cardinality: many_to_many,
         properties: {how: {type: text, markings: [personal]}}}
        ---
        {mapping: m, link: knows, reads: teams, key: code,
         properties: {from_key: {sql: "'P1'"}, to_key: {sql: "'P' || (code[2]::INT + 1)"}, how: title}}
        """
    office.write({"ontology/knows.yaml": link}).build()
    with serving(office, "guest") as client:
        assert "P2 · how masked" in client.get("/object/Person", key="P1").text
        assert "P2 masked" in client.get("/links/knows", key="P1", direction="to").text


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
        ("/links/nothing?key=P1", 404, 'There is no link "nothing"'),
        ("/lineage?dataset=signup", 400, 'Did you mean "signups"'),
        ("/objects/Person?where={", 400, "not valid JSON"),
        ('/objects/Person?where={"%5Cud800":1}', 400, "not valid JSON"),
        ("/objects/Person?where=[1]", 400, "A filter is an object"),
        ("/objects/Person?order=agee", 400, 'Did you mean "age"'),
        ("/objects/Person?valid_at=soon", 400, "is not a time"),
        ("/download/Person?format=exe", 400, "Choose xlsx or csv"),
        ("/rejects/Person?record=crm:1", 404, "no such rejected row"),
        ("/trace/Person?key=P1&property=town&source=crm&delivery=9&page=9", 200, "Show the rows of all files"),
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
