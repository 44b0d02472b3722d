"""A type whose second version changes a unit."""

import textwrap

from things import declare

PARTS = """
    object: Part
    key: number
    properties:
      number: {type: integer}
      name: {type: text}
      weight: {type: number, unit: kg, min: 0}
      grade: {type: enum, values: {a: Best, b: Good}}
    ---
    mapping: erp
    object: Part
    reads: erp
    key: id
    valid_from: since
    properties: {number: id, name: name, weight: kg, grade: grade}
    ---
    {action: weigh, object: Part@1, parameters: {kg: number}, set: {weight: $kg}}
    ---
    {query: weights, sql: 'SELECT number, weight FROM objects."Part@1" ORDER BY 1'}
    """
ERP = "id,name,kg,grade,since 1,bolt,2,a,2020-01-01 1,bolt,3,a,2021-01-01 2,nut,0.5,b,2020-01-01"
TO_GRAMS = "{migration: Part, to: 2, forward: {weight: weight * 1000}, backward: {weight: weight / 1000}}"


def declare_parts(scratch):
    return declare(scratch, PARTS, erp=ERP)


def change(scratch, old, new):
    return scratch.edit("ontology/t.yaml", old, new)


def migrate(scratch, *documents):
    return scratch.write({"ontology/migrations.yaml": "\n---\n".join(map(textwrap.dedent, documents))})


def in_grams(parts):
    return migrate(
        change(change(parts, "unit: kg", "unit: g"), "object: Part\nreads", "object: Part@1\nreads"), TO_GRAMS
    )
