"""What `forge client python` writes, and where."""

import ast
import inspect
import json
import sys
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from functools import partial
from pathlib import Path
from uuid import UUID

import pytest
from clients import client_package, connect, mypy_errors, ruff_complaints, token_of
from club import api_of, build_club
from hypothesis import example, given
from hypothesis import strategies as st
from projects import REPOSITORY

from forge_dagster.api.client.package import write_package
from forge_dagster.api.client.source import Scope, docstring, string
from forge_dagster.core.errors import ForgeError, InvalidError

RIGHT = """
import datetime as dt
from decimal import Decimal
from typing import assert_type

from club_client import Client, Filter, Geometry, Member, Team, count

client = Client("http://127.0.0.1", "token")
members, props = client.objects.Member, Member.props
condition: Filter[Member] = (props.town == "Bonn") & ~(props.credit > 5) | (props.joined <= dt.date.today())
for member in members.where(condition).order_by(props.credit.desc(), props.town):
    assert_type(member.credit, Decimal | None)
    assert_type(member.seen, dt.datetime | None)
    assert_type(member.home, Geometry | None)
for row in members.aggregate(props.credit.sum(), count(), group_by=[props.team, props.town]):
    assert_type(row[props.credit.sum()], Decimal | None)
    assert_type(row[props.team], int | None)
    assert_type(row[count()], int)
for team, visit in members.at(valid_at=dt.date.today()).visits_with_properties("M1"):
    assert_type(team, Team)
    assert_type(visit.times, int | None)
assert_type(next(members.changes()).items[0].object, Member | None)
assert_type(client.queries.in_town(town="Bonn")[0].credit, Decimal | None)
client.actions.spend("M1", amount=Decimal(1), reason="Tea", dry_run=True)
"""
WRONG = [
    "members.where(props.twon == 'Bonn')",
    "members.where(props.town == 1)",
    "members.where(props.town != None)",
    "members.where(props.credit > '5')",
    "members.where(props.credit > 0.1)",
    "members.where(props.joined.is_in(['2020-01-01']))",
    "members.where(props.home == {})",
    "members.where(Team.props.title == 'Chess')",
    "members.where((props.town == 'Bonn') & (Team.props.id == 1))",
    "members.where((props.town == 'Bonn') | (props.team == 'one'))",
    "members.order_by(Team.props.title.desc())",
    "members.order_by(props.home)",
    "members.aggregate(props.town.sum())",
    "members.match(email=1)",
    "members.get('M1').town = 'Ulm'",
    "client.actions.spend('M1')",
    "client.actions.spend('M1', amount='1')",
    "client.actions.leave('M1', dryrun=True)",
    "client.actions.visit('M1')",
    "client.queries.in_town(town='Bonn')[0].email",
]


@pytest.mark.slow
def test_mypy_accepts_the_package_and_its_use_and_rejects_each_mistake(package):
    folder = Path(package.__file__).parent.parent
    (folder / "use.py").write_text(RIGHT + "\n".join(WRONG))
    errors = mypy_errors(folder, "club_client", "use.py")
    first = RIGHT.count("\n") + 1
    expected = {f"use.py:{first + number}" for number in range(len(WRONG))}
    assert {error.partition(": error")[0] for error in errors} == expected, errors


def test_it_is_tidy_and_needs_only_the_standard_library(package, reader):
    folder = Path(package.__file__).parent
    assert (folder / "py.typed").exists()
    assert ruff_complaints(folder) == ""
    program = "import sys, club_client; print(club_client.Client(*sys.argv[1:]).objects.Team.get(1).title)"
    # With -S and -E, nothing that is installed can be imported.
    command = [sys.executable, "-S", "-E", "-c", f"import sys; sys.path.append({str(folder.parent)!r}); {program}"]
    assert reader.scratch.shell(*command, reader.url, token_of(reader)).stdout == "Rowing\n"


def test_descriptions_become_docstrings(package):
    assert package.Member.__doc__ == "Somebody who has joined."
    assert 'town: str | None\n    """Where they live."""' in inspect.getsource(package.Member)


@pytest.mark.slow
def test_a_role_gets_only_what_it_may_use(built_once, tmp_path):
    club = built_once(build_club)
    report = club.forge("client", "python", "--output", str(tmp_path / "small"), "--role", "analyst", "--json").stdout
    assert json.loads(report)["actions"] == ["spend", "join"]
    with client_package(club, tmp_path / "small", "analyst") as package:
        assert not {"name", "email"} & {*package.Member.__annotations__, *vars(package.Member.props)}
        assert list(package.VisitsLink.__annotations__) == ["times"]
    write_package(club.project._workspace, "guest", tmp_path / "small")
    assert not [path for path in (tmp_path / "small").glob("*.py") if "Member" in path.read_text()]
    assert ruff_complaints(tmp_path / "small") == ""


def test_only_its_own_files_are_overwritten(built_once, tmp_path):
    workspace, folder = built_once(build_club).project._workspace, tmp_path / "mine"
    folder.mkdir()
    (folder / "notes.txt").write_text("mine")
    for taken in (folder, tmp_path):
        with pytest.raises(InvalidError, match="forge client has not written it"):
            write_package(workspace, None, taken)
    assert [path.name for path in tmp_path.rglob("*")] == ["mine", "notes.txt"]

    (folder / "notes.txt").unlink()
    write_package(workspace, None, folder)
    (folder / "notes.txt").write_text("mine")
    write_package(workspace, None, folder)
    assert (folder / "notes.txt").read_text() == "mine"
    (folder / "models.py").write_text("mine")
    with pytest.raises(InvalidError, match=r"models\.py exists"):
        write_package(workspace, None, folder)
    with pytest.raises(InvalidError, match='cannot import a package called "acme-client"'):
        write_package(workspace, None, tmp_path / "acme-client")


def test_an_unbuilt_project_is_told_to_build(shop, tmp_path):
    with pytest.raises(ForgeError, match="Run forge build"):
        write_package(shop.project._workspace, None, tmp_path / "shop_client")
    assert not (tmp_path / "shop_client").exists()


# Users' names and texts

TEXT = 'Say """hi""" to C:\\new\\N{x} and {y}, "\'Größe\'"'
NAMES = ["class", "class_", "key", "props", "self", "date", "str", "dt", "limit", "not", "net price", "net_price"]
NAMES += ["2nd", "__x", "Größe", "名前", "\ufb01x", "fix", 'a"b\\', "€", "ClientV1"]
EVERY_TYPE = """
    SELECT 1.5::DECIMAL(4,2) AS "class", 'nan'::DOUBLE AS nan, TIMESTAMP '2024-01-02 03:04:05' AS local,
           TIME '01:02:03' AS clock, -INTERVAL 90 SECOND AS span, '00000000-0000-0000-0000-000000000001'::UUID AS id,
           [DATE '2024-01-02', NULL] AS days, {'from': 0.1, 'at': [{'t': $moment}]} AS nested, MAP {'a': 0.2} AS map,
           $options::TEXT AS "count(*)"
    """
ODD_ONTOLOGY = [
    {
        "object": "Client",
        "description": TEXT,
        "key": "id",
        "properties": {
            "id": {"type": "text"},
            **{name: {"type": "text", "description": TEXT} for name in NAMES},
            "day": {"type": "date"},
            "days": {"type": "date", "many": True},
            "state": {"type": "enum", "values": [TEXT, "it's"]},
            "boss": {"type": "reference", "to": "Client"},
        },
        "identity": {"keys": ["class"]},
    },
    {
        "mapping": "m",
        "object": "Client",
        "reads": "s",
        "key": "id",
        "properties": {
            "id": "id",
            "boss": "boss",
            **{name: {"sql": f"id || '-val{n}'"} for n, name in enumerate(NAMES)},
        },
    },
    {
        "link": "where",
        "description": TEXT,
        "between": ["Client"] * 2,
        "cardinality": "one_to_many",
        "via": "Client.boss",
    },
    {
        "object": "Geheim",
        "key": "id",
        "properties": {"id": {"type": "text", "markings": ["m"]}, "key": {"type": "text"}},
    },
    {"mapping": "g", "object": "Geheim", "reads": "t", "key": "id", "properties": {"id": "id", "key": "n"}},
    {
        "action": "import",
        "description": TEXT,
        "object": "Client@1",
        "parameters": {
            "reason": {"type": "enum", "values": [TEXT], "description": TEXT},
            "key": "date",
            "days": {"type": "date", "many": True},
        },
        "set": {"state": "$reason", "day": "$key", "days": "$days"},
    },
    {"query": "at", "parameters": {"moment": "timestamp", "options": "boolean"}, "sql": EVERY_TYPE},
    {"role": "app", "objects": ["Client@1", "Geheim@1"], "actions": ["import"]},
]


def build_odd(scratch):
    sources = "name: t\nsources:\n  s: {path: s.csv, mode: snapshot}\n  t: {path: t.csv, mode: snapshot}\n"
    ontology = "\n---\n".join(json.dumps(document, ensure_ascii=False) for document in ODD_ONTOLOGY)
    files = {"s.csv": "id,boss\na,\nb,a\n", "t.csv": "id,n\nx,one\n"}
    scratch.write({"forge.yaml": sources, "ontology/odd.yaml": ontology, **files}).build()


@pytest.mark.slow
def test_any_name_and_text_gives_a_working_package(built, tmp_path):
    odd = built(build_odd)
    with client_package(odd, tmp_path / "odd", "app") as package, api_of(odd, "app") as api:
        assert mypy_errors(tmp_path, "odd") == []
        assert ruff_complaints(tmp_path / "odd") == ""
        client, props = connect(package, api), package.Client_.props
        objects = client.objects.Client
        attributes = {each.name: attribute for attribute, each in vars(props).items() if hasattr(each, "is_null")}
        expected = {
            "class": "class__",
            "class_": "class_",
            "key": "key_",
            "date": "date",
            "2nd": "n2nd",
            "名前": "名前",
        }
        assert expected.items() <= attributes.items()
        for number, name in enumerate(NAMES):
            [found] = objects.where(getattr(props, attributes[name]) == f"b-val{number}")
            assert (found.key, getattr(found, attributes[name])) == ("b", f"b-val{number}")
        assert objects.match(class__="b-val0")[0].key == "b"
        assert [each.key for each in (*objects.where_("a"), *objects.where_reverse("b"))] == ["b", "a"]
        assert [vars(each) for each in client.objects.Geheim] == [{"key_": "one"}]

        assert package.ClientV1.__doc__ == TEXT
        days = [date(2024, 1, 2), date(2024, 1, 3)]
        done = client.actions.import_("a", reason_=TEXT, key_=days[0], days=days, reason="Why")
        assert done.set == {"state": TEXT, "day": days[0], "days": days}
        assert [each.days for each in objects] == [days, []]
        assert [each.key for each in objects.where(props.days.has(days[1]) & props.days.has_any(days))] == ["a"]
        assert [row[props.days.each] for row in objects.aggregate(group_by=[props.days.each])] == [*days, None]
        assert [each.value for each in objects.history("a") if each.property == "days"] == days
        assert objects.where(props.state == TEXT).count() == 1
        assert objects.trace("a", props.net_price_).value == "a-val10"

        moment = datetime(2024, 1, 2, 3, 4, 5, 6, tzinfo=UTC)
        [row] = client.queries.at_(moment=moment, options=False)
        assert (row.class_, str(row.nan), row.id, row.count) == (Decimal("1.50"), "nan", UUID(int=1), "false")
        assert (row.local, row.clock, row.span) == (
            datetime(2024, 1, 2, 3, 4, 5),
            time(1, 2, 3),
            timedelta(seconds=-90),
        )
        assert (row.days, row.map) == ([date(2024, 1, 2), None], {"a": Decimal("0.2")})
        assert (row.nested.from_, row.nested.at[0].t) == (Decimal("0.1"), moment)


#: With a combining accent, a ligature, a superscript, and characters that break or turn a line.
TEXTS = st.text("\"'\\ \n\r\t\0x{_1é\u0301\ufb01\u00b2\u2028\u202e")


@given(TEXTS)
@example('""""')
@example('a\\"')
@example('x" ' * 100 + "\\" * 200)
def test_a_text_stays_text(text):
    assert ast.literal_eval(string(text)) == text
    written = "\n".join(docstring(text, depth=0)) or '""'
    assert ast.literal_eval(written).split() == text.split()


@given(st.lists(TEXTS, unique=True))
@example(["\u0301", "\uff43lass", "\uff3f\uff3fx", "\u00b2"])
def test_names_become_distinct_public_identifiers(names):
    given = list(Scope().add_all(names).values())
    assert len(set(given)) == len(names)
    assert [ast.parse(name, mode="eval").body.id for name in given if not name.startswith("_")] == given


# Applications for the example project


def build_example(scratch):
    scratch.forge("init", ".")
    assert scratch.project.build(fetch=True).ok


def run_application(api, *arguments, status=0):
    """Run a script that can import nothing that is installed, and return what it prints."""
    settings = {"FORGE_URL": api.console.url, "FORGE_TOKEN": token_of(api), "no_proxy": "127.0.0.1"}
    done = api.scratch.shell(sys.executable, "-S", "-E", *arguments, status=status, env=settings)
    return (done.stdout + done.stderr).strip()


@pytest.mark.slow
def test_the_program_in_the_guide_runs(built):
    scratch = built(build_example)
    program = (REPOSITORY / "docs/guides/client.md").read_text().partition("```python\n")[2].partition("```")[0]
    scratch.write({"app/tour.py": program}).forge("client", "python", "--output", "app/acme_client")
    assert mypy_errors(scratch.root / "app", "tour.py") == []
    with api_of(scratch, "support") as api:
        assert run_application(api, "app/tour.py").startswith(api.properties("Customer", "C0007")["name"])
        assert api.properties("Customer", "C0007")["city"] == "Bonn"


@pytest.mark.slow
def test_the_example_signs_people_up(built):
    scratch = built(build_example)
    scratch.forge("client", "python", "--output", "app/acme_client", "--role", "website")
    scratch.write({"app/sign_up.py": (REPOSITORY / "examples/sign_up/sign_up.py").read_bytes()})
    assert mypy_errors(scratch.root / "app", "sign_up.py") == []
    with api_of(scratch, "website") as api:
        sign_up = partial(run_application, api, "app/sign_up.py")
        where = {"subscribed": {"is_null": True}, "email": {"is_null": False}}
        key, known = next(iter(api.objects("Customer", where=where).items()))
        assert sign_up(known["name"], known["email"].upper(), "Ulm") == f"Subscribed the customer {key}."
        assert api.properties("Customer", key)["subscribed"] is True

        count = len(api.objects("Customer"))
        new = "Ada Byron", "ada@example.org", "London"
        added = sign_up(*new).removeprefix("Added the customer ").removesuffix(".")
        assert sign_up(*new) == f"The customer {added} is subscribed already."
        assert "cannot be" in sign_up("Bo Li", "no address", "Rom", status=1)
        assert scratch.project.build().ok
        assert sign_up(*new) == f"The customer {added} is subscribed already."
        assert len(api.objects("Customer")) == count + 1
