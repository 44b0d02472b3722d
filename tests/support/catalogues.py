"""Seeded records of things other than people. Each row is its mapping, its true cluster, and then its values."""

import random

from people import word
from things import declare, deliver

SHOPS = """
    object: T
    key: number
    properties: {number: {type: text}, title: {type: text}, price: {type: text}}
    identity: {match: {compare: {title: text, price: number}, distinct_within: [a, b]}}
    ---
    {mapping: a, object: T, reads: a, key: id, properties: {title: title, price: price}}
    ---
    {mapping: b, object: T, reads: b, key: id, properties: {title: title, price: price}}
    """


def slip(rng, text):
    position = rng.randrange(1, len(text))
    return text[:position] + rng.choice("xyw") + text[position + 1 :]


def products(families=120, seed=1):
    """Two shops' titles and prices. A family's products differ in little more than their model number."""
    rng, rows = random.Random(seed), []
    makers, kinds = ([word(rng, syllables) for _ in range(12)] for syllables in (3, 4))
    for family in range(families):
        maker, kind, series = rng.choice(makers), rng.choice(kinds), word(rng, 1)
        for variant in range(rng.choice([1, 2, 3])):
            number, price, cluster = rng.randrange(100, 999), rng.randrange(10, 500), f"{family}-{variant}"
            if rng.random() < 0.9:
                rows.append(("a", cluster, f"{maker} {word(rng, 2)} {kind} - {series}{number}", str(price)))
            if rng.random() < 0.9:
                title = f"{maker} {series}-{number}{rng.choice(['', '', 'na'])} {kind}s {word(rng, 2)}"
                rows.append(("b", cluster, title, rng.choice([None, str(price * rng.randrange(70, 110) // 100)])))
    return rows


def deliver_products(scratch, rows):
    """`rows` are by their id."""
    for mapping in "ab":
        lines = [f"{n},{row[2].replace(' ', '~')},{row[3] or ''}" for n, row in rows.items() if row[0] == mapping]
        deliver(scratch, **{mapping: " ".join(["id,title,price", *lines])})
    return scratch


def declare_shops(scratch, rows):
    return deliver_products(declare(scratch, SHOPS, a="", b=""), dict(enumerate(rows)))


def credits(size=600, seed=1):
    """Two catalogues in which a record has a person's name or a film's title, and never both."""
    rng, rows = random.Random(seed), []
    firsts = [word(rng, 2) for _ in range(60)]
    for cluster in range(size):
        is_film = cluster % 3 == 0
        text = " ".join(word(rng, 3) for _ in range(3)) if is_film else f"{rng.choice(firsts)} {word(rng, 4)}"
        for mapping in rng.choice(["a", "b", "ab"]):
            value = slip(rng, text) if rng.random() < 0.05 else text
            rows.append((mapping, cluster, value, None) if is_film else (mapping, cluster, None, value))
    return rows


def companies(size=30, largest=120, seed=1):
    """A name, a street, a phone number and some loose keywords, with about 20 records for each company."""
    rng, rows = random.Random(seed), []
    keywords = [word(rng, 3) for _ in range(400)]
    for cluster in range(size):
        name, street = f"{word(rng, 3)} {word(rng, 4)}", f"{rng.randrange(1, 99)} {word(rng, 3)} Road"
        phone = str(rng.randrange(10**8, 10**9))
        for _ in range(rng.randrange(2, 35) if cluster else largest):
            spelling = (slip(rng, name) if rng.random() < 0.1 else name) + rng.choice(["", " Ltd", " Inc", " B.V."])
            contact = (rng.choice([value, value, value, None, slip(rng, value)]) for value in (street, phone))
            rows.append(("a", cluster, spelling, *contact, " ".join(rng.sample(keywords, 3))))
    return rows


def lookalikes(shared, own, groups=60, seed=1):
    """Groups of different things that share one value, such as a household. Some things are recorded twice."""
    rng, rows = random.Random(seed), []
    for group in range(groups):
        value = shared(rng)
        for member in range(rng.randrange(2, 9)):
            rows += [("a", f"{group}-{member}", *own(rng, value, member))] * rng.choice([1, 1, 1, 1, 2])
    return rows
