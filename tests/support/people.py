"""Seeded people, some of whom are recorded twice with typing errors."""

import random
from datetime import date, timedelta

from things import declare

PEOPLE = """
    object: Person
    key: number
    properties:
      {number: {type: text}, first: {type: text}, last: {type: text}, born: {type: text}, street: {type: text}}
    identity:
      match:
        compare: {first: name, last: name, born: date, street: address}
        link_above: 0.9
        never_below: 0.5
    ---
    {mapping: crm, object: Person, reads: crm, key: id,
     properties: {first: first, last: last, born: born, street: street}}
    """
HEADER = "id,first,last,born,street"


def word(rng, syllables):
    return "".join(rng.choice("bdfgklmnprstvz") + rng.choice("aeiou") for _ in range(syllables))


def crowd(size, seed=1, twice=0.3):
    """Lines for `deliver`. A person's records have the ids N and Nb."""
    rng, lines = random.Random(seed), []
    firsts, lasts = ([word(rng, syllables) for _ in range(size // share + 5)] for syllables, share in ((3, 8), (4, 2)))
    for number in range(size):
        born = date(1950, 1, 1) + timedelta(days=rng.randrange(20_000))
        cells = [rng.choice(firsts), rng.choice(lasts), str(born), f"{word(rng, 3)}weg~{rng.randrange(1, 90)}"]
        lines.append(",".join([f"{seed}-{number}", *cells]))
        if rng.random() < twice:
            spoilt = rng.randrange(len(cells))
            cells[spoilt] = rng.choice(["", cells[spoilt][:2] + "7" + cells[spoilt][3:], cells[spoilt]])
            lines.append(",".join([f"{seed}-{number}b", *cells]))
    return lines


def declare_people(scratch, lines):
    return declare(scratch, PEOPLE, crm=" ".join([HEADER, *lines]))


def groups(scratch, type_, **moment):
    """Each object's key with its records' own keys."""
    sql = f"SELECT object, string_agg(split_part(record, ':', 2), ' ' ORDER BY record) FROM identity.{type_} GROUP BY 1"
    return dict(scratch.rows(sql, **moment))
