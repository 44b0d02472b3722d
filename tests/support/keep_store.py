"""Has a released commit of FORGE write a store, and keeps it for tests/store/test_kept.py.

    python tests/support/keep_store.py COMMIT            # once for each release: kept/COMMIT.tar.xz
    python tests/support/keep_store.py 1c22f2b faults    # kept/1c22f2b-faults.tar.xz, with that release's wrong results
    python tests/support/keep_store.py 1c22f2b matching  # kept/1c22f2b-matching.tar.xz, with its match models

The stories use the public interface alone, so every release can play them. An archive is never written again.
"""

import json
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path
from tempfile import TemporaryDirectory

from people import crowd
from projects import REPOSITORY, Scratch

KEPT = REPOSITORY / "tests/store/kept"

COMPANY = {
    "forge.yaml": """
        name: company
        sources:
          crm: {path: crm.csv, mode: snapshot}
          web: {path: web.csv, columns: {id: int}, on_invalid: quarantine}
          erp: {path: erp.csv, mode: snapshot, key: [id], columns: {id: bigint}}
          orders: {path: 'orders/*.jsonl', key: [id], columns: {day: date}}
        """,
    "crm.csv": """
        id,number,name,town,email,age
        1,P1,Ada Adler,Bonn,ada@x.org,30
        2,P2,Bo Berg,Kiel,bo@x.org,41
        3,P3,Cy Cole,Ulm,cy@x.org,52
        """,
    "web.csv": "id,name,town,email\n1,Bo Berg,,\n2,Cy Cole,,\n3,A. Adler,Bonn,ada@x.org\nx,Nobody,,\n",
    "erp.csv": "id,name,kg,owner\n1,bolt,2,P1\n2,nut,0.5,P2\n",
    "orders/1.jsonl": "".join(
        json.dumps({"id": n, "part": 1 + n % 2, "price": n + 0.5, "day": f"2024-01-{n:02}"}) + "\n"
        for n in range(1, 21)
    ),
    "transforms/claims.csv": "part,owner\n1,P1\n1,P2\n",
    "transforms/signups.sql": "SELECT id, trim(name) AS name, town, email FROM web WHERE id < 99",
    "transforms/sales.sql": """
        WITH dated AS (SELECT part, price, day + INTERVAL 1 MONTH AS due FROM orders)
        SELECT part, sum(price) AS total, max(due) AS last_due FROM dated GROUP BY part
        """,
    "transforms/sales.yaml": "key: [part]\nexpect:\n  - range: {column: total, min: 0}\n",
    "transforms/towns.py": """
        from forge_dagster import transform


        @transform(reads=["crm"])
        def towns(crm):
            return crm.select(["town"])
        """,
    "ontology/company.yaml": """
        object: Person
        key: number
        properties:
          number: {type: text}
          name: {type: text, markings: [personal], resolve: {leading: [crm]}}
          email: {type: text, markings: [personal]}
          town: {type: text}
          age: {type: integer, min: 0}
        identity: {keys: [email], match: {compare: {name: name, town: exact}, link_above: 0.999, never_below: 0.5}}
        ---
        {mapping: crm, object: Person, reads: crm, key: id,
         properties: {number: number, name: name, email: email, town: town, age: age}}
        ---
        {mapping: web, object: Person, reads: signups, key: id, properties: {name: name, email: email, town: town}}
        ---
        object: Part
        key: number
        properties:
          number: {type: integer}
          weight: {type: number, unit: kg, min: 0}
          owner: {type: reference, to: Person}
        ---
        {mapping: erp, object: Part, reads: erp, key: id, properties: {number: id, weight: kg}}
        ---
        {mapping: claims, object: Part, reads: claims, key: part, properties: {number: part, owner: owner}}
        ---
        {link: owns, between: [Person, Part], cardinality: one_to_many, via: Part.owner}
        ---
        {action: move, object: Person@1, parameters: {to: text}, set: {town: $to}}
        ---
        {action: weigh, object: Part@1, parameters: {kg: number}, set: {weight: $kg}}
        ---
        {role: guest, objects: [Person@1, Part@1]}
        """,
}
TABLES = (
    *("raw.crm", "raw.orders", "orders", "history.orders", "history.erp", "claims", "signups", "sales", "towns"),
    *("objects.Person", "statements.Person", "identity.Person", "links.owns"),
    *("objects.Part", 'objects."Part@1"', "statements.Part"),
    *(f"forge.{name}" for name in ("runs", "deliveries", "quarantine", "rejects", "reviews", "merges", "decisions")),
)


def texts(scratch, table, columns=None, **moment):
    """A table's values as text, by column."""
    picks = ", ".join(f'"{name}"' for name in columns) if columns else "*"
    query = f"SELECT COLUMNS(*)::TEXT FROM (SELECT {picks} FROM {table}) ORDER BY ALL"
    return scratch.project.query(query, **moment).to_pydict()


def company(scratch):
    """Two releases, with decisions, a refused update and a withdrawal in the first, and a migration in the second."""
    project = scratch.write(COMPANY).release().project
    first_run = scratch.value("SELECT min(run) FROM forge.runs")
    project.act("move", "P3", {"to": "Aalen"}, reason="She called")
    project.act("weigh", 2, {"kg": 0.75}, reason="Weighed again")
    project.undo(project.confirm_match("Person", "crm:3", "web:2"))
    project.confirm_match("Person", "crm:2", "web:1")
    project.resolve_conflict(scratch.value("SELECT id FROM forge.conflicts"), choose="P2", reason="Sold")
    scratch.edit("crm.csv", "bo@x.org,41", "bo@x.org,-1")
    scratch.write({"orders/2.jsonl": '{"id": 1, "part": 2, "price": 9.25, "day": "2024-02-01"}\n'}).build()
    project.withdraw("orders", "orders/2.jsonl", reason="A test file")
    scratch.build()
    scratch.write({"orders/3.jsonl": '{"id": 2, "part": 1, "price": 7.25, "day": "2024-02-02"}\n'}).build()
    before_release = {table: texts(scratch, table) for table in ("objects.Person", "objects.Part", "sales")}

    scratch.edit("ontology/company.yaml", "unit: kg", "unit: g")
    scratch.edit("ontology/company.yaml", "object: Part, reads: erp", "object: Part@1, reads: erp")
    migration = "{migration: Part, to: 2, forward: {weight: weight * 1000}, backward: {weight: weight / 1000}}"
    scratch.write({"ontology/migrations.yaml": migration}).release()
    scratch.switch("trial", new=True).write({"transforms/t.sql": "SELECT 1 AS n"}).build()
    scratch.remove("transforms/t.sql").switch("main")
    return {
        "tables": {table: texts(scratch, table) for table in TABLES},
        "first_run": first_run,
        "first_people": texts(scratch, "objects.Person", known_at=first_run),
        "before_release": before_release,
    }


FAULTS = {
    "forge.yaml": """
        name: faults
        sources:
          widened: {path: 'widened/*.jsonl'}
          revived: {path: revived.csv}
          terms: {path: 'terms/*.csv', key: [id]}
          angles: {path: 'angles/*.csv', key: [id], columns: {y: double}}
          births: {path: births.csv, columns: {day: date}, on_invalid: quarantine}
          people: {path: people.csv}
          staff: {path: staff.csv, columns: {salary: int}}
          sound: {path: sound.csv, columns: {day: date}}
        """,
    "widened/1.jsonl": '{"n": 7}\n',
    "widened/2.jsonl": '{"n": 1.5, "extra": true}\n',
    "revived.csv": "id,v\n1,10\n2,n/a\n",
    "terms/1.csv": "id,terms\n" + "".join(f"{n},net30\n" for n in range(1, 9)),
    "angles/1.csv": "id,y\n" + "".join(f"{n},0.0\n" for n in range(1, 9)),
    "births.csv": "id,day\n1,0000-10-17\n2,1990-10-17\n",
    "people.csv": "id,born\n1,0000-10-17\n2,1990-10-17\n",
    "staff.csv": "salary\n73123\n",
    "transforms/staff.yaml": """
        markings: {salary: [secret]}
        expect: [{holds: 'salary * 100 * salary <> salary', name: fits, severity: warn}]
        """,
    "sound.csv": "id,day\n1,2024-03-01\n",
    "transforms/halves.sql": "SELECT n // 2 AS half FROM widened",
    "transforms/due.sql": """
        WITH t AS (SELECT id, if(terms = 'monthly', INTERVAL 1 MONTH, INTERVAL 30 DAY) AS term FROM terms)
        SELECT id, (DATE '2024-02-01' + term)::DATE AS due FROM t
        """,
    "transforms/holidays.csv": "day\n0000-12-25\n",
    "transforms/holidays.yaml": "columns: {day: date}\n",
    "transforms/checked.sql": "SELECT day FROM sound",
    "transforms/checked.yaml": """
        expect:
          - gx: {type: expect_column_values_to_not_be_in_set, column: day, value_set: [2024-03-01]}
            severity: warn
        """,
    "ontology/people.yaml": """
        {object: Person, key: id, properties: {id: {type: text}, born: {type: date}}}
        ---
        {mapping: people, object: Person, reads: people, key: id, properties: {id: id, born: born}}
        """,
}


def faults(scratch):
    """Release 1c22f2b builds all of this green and wrong, except `sound`, and then releases it twice."""
    project = scratch.write(FAULTS).project
    scratch.build()
    scratch.edit("forge.yaml", "path: revived.csv", "path: revived.csv, columns: {v: bigint}")
    scratch.write({"revived.csv": "id,v\n1,10\n2,20\n"})
    scratch.write({"terms/2.csv": "id,terms\n1,monthly\n", "angles/2.csv": "id,y\n1,-0.0\n"}).build()
    project.withdraw("widened", "widened/2.jsonl")
    project.withdraw("revived", "revived.csv")
    scratch.release().write({"transforms/later.sql": "SELECT 1 AS n"}).release()
    tables = ("widened", "revived", "halves", "due", "angles", "births", "holidays", "objects.Person")
    return {"tables": {table: texts(scratch, table) for table in tables}}


MATCHED_TYPE = """
object: {name}
key: number
properties: {{number: {{type: text}}, name: {{type: text}}, born: {{type: text}}, street: {{type: text}},
  note: {{type: text}}, phone: {{type: text}}}}
identity: {{match: {{compare: {{name: name, born: date, street: address, note: text, phone: phone}}}}}}
---
{{mapping: crm, object: {name}, reads: {source}, key: id,
  properties: {{name: name, born: born, street: street, note: note, phone: phone}}}}
"""
#: Later editions of the comparisons see more in these pairs than the first.
TELLING_PAIRS = [
    "Bill Smith,,Flat A 9 Sarn Road,Phone KX-500 black,+7 495 1234567",
    "William Smith,,Flat B 9 Sarn Road,phone kx500,8 495 1234567",
    "Ivan Petrov,1950-01-01,,red fox,+44 20 79460000",
    "Иван Петров,1950-01-01,,red foxes,+33 20 79460000",
]


def scores(scratch, type_):
    pairs = [scratch.project.explain_match(type_, f"crm:t{n}", f"crm:t{n + 1}") for n in (0, 2)]
    return [[pair.model, pair.weight, pair.evidence] for pair in pairs]


def matching(scratch):
    """Stored has a model in the store, and Filed a file of weights. A confirmation has torn an object of Torn."""
    header, lines = "id,name,born,street,note,phone", [f"t{n},{row}" for n, row in enumerate(TELLING_PAIRS)]
    for line in crowd(120):
        number, first, last, born, street = line.replace("~", " ").split(",")
        lines.append(f"{number},{first} {last},{born},{street},,")
    few = [
        f"{name}{n},{row},," for name, row in (("a", "Ada Berg,1980-01-02,Kai 1"), ("b", "Tim Voss,,")) for n in "12"
    ]
    types = {"Stored": "many", "Filed": "many", "Torn": "few"}
    files = {f"ontology/{name}.yaml": MATCHED_TYPE.format(name=name, source=source) for name, source in types.items()}
    files["forge.yaml"] = "name: t\nsources: {many: {path: many.csv, mode: snapshot}, few: {path: few.csv}}"
    scratch.write({**files, "many.csv": "\n".join([header, *lines, ""]), "few.csv": "\n".join([header, *few, ""])})
    scratch.build()
    scratch.project.train_match("Filed")
    scratch.project.confirm_match("Torn", "crm:a1", "crm:b1")
    scratch.build()
    return {
        "tables": {f"identity.{name}": texts(scratch, f"identity.{name}") for name in types},
        "scores": {name: scores(scratch, name) for name in ("Stored", "Filed")},
    }


def write_archive(story, archive):
    with TemporaryDirectory() as folder:
        scratch = Scratch(Path(folder, "project"))
        scratch.write({"expected.json": json.dumps(story(scratch))})
        shutil.rmtree(scratch.root / ".git", ignore_errors=True)
        with tarfile.open(archive, "x:xz") as files:
            files.add(scratch.root, ".")


def run_with_release(commit, arguments):
    """Run this script again, with that commit's package in front of the installed one."""
    with TemporaryDirectory() as folder:
        subprocess.run(["git", "archive", "--output", f"{folder}/code.tar", commit], cwd=REPOSITORY, check=True)
        with tarfile.open(f"{folder}/code.tar") as files:
            files.extractall(folder, filter="data")
        environment = {**os.environ, "PYTHONPATH": folder, "FORGE_KEPT_COMMIT": commit}
        subprocess.run([sys.executable, __file__, *arguments], env=environment, check=True)


if __name__ == "__main__":
    commit, *variant = sys.argv[1:]
    if os.environ.get("FORGE_KEPT_COMMIT") == commit:
        story = {"faults": faults, "matching": matching}[variant[0]] if variant else company
        write_archive(story, KEPT / f"{'-'.join(sys.argv[1:])}.tar.xz")
    else:
        run_with_release(commit, sys.argv[1:])
