"""Writes the landing files and the database of the example company. The same seed always gives the same data.

Usage: python examples/company/generate.py [FOLDER]
"""

import csv
import json
import random
import sqlite3
import sys
from contextlib import closing
from datetime import UTC, date, datetime, timedelta
from pathlib import Path

FIRST_NAMES = ["Ada", "Björn", "Clara", "Deniz", "Emil", "Femke", "Greta", "Hugo", "Ines", "Jonas", "Lotte", "Malik"]
LAST_NAMES = ["Berg", "Claes", "de Vries", "Fuchs", "Gruber", "Holm", "Jäger", "Keller", "Müller", "Novak", "Yilmaz"]
CITIES = {"Köln": "DE", "Hamburg": "DE", "München": "DE", "Wien": "AT", "Zürich": "CH", "Gent": "BE", "Aarhus": "DK"}
PRODUCTS = ["Gießkanne", "Spaten", "Rasenmäher", "Heckenschere", "Schubkarre", "Gewächshaus", "Rechen", "Schlauch"]
CENTS = [1490, 3250, 42900, 8995, 11900, 124900, 1875, 2799]
GRAMS = [450, 1900, 24500, 3100, 13800, 61000, 900, 2600]
STAFF = {"AB": "Anke Brandt", "MO": "Mats Olsen", "SR": "Sara Rossi"}


def customer(rng: random.Random, number: int, since: date) -> dict[str, str]:
    city = rng.choice(list(CITIES))
    return {
        "customer_no": f"C{number:04}",
        "first_name": rng.choice(FIRST_NAMES),
        "last_name": rng.choice(LAST_NAMES),
        "email": "" if rng.random() < 0.1 else f"Customer{number}@Example.org",
        "city": city,
        "country": CITIES[city],
        "since": since.isoformat(),
    }


def write_csv(path: Path, rows: list[dict[str, str]], encoding: str = "utf-8", delimiter: str = ",") -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", encoding=encoding, newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]), delimiter=delimiter, lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)


def write_crm(rng: random.Random, folder: Path) -> list[dict[str, str]]:
    """Two monthly exports. Between them some customers join and some move."""
    customers = [customer(rng, n, date(2021, 1, 1) + timedelta(days=rng.randrange(1400))) for n in range(1, 37)]
    write_csv(folder / "crm/customers_2025-03-01.csv", customers)
    for mover in rng.sample(customers, 3):
        mover["city"] = rng.choice([city for city in CITIES if city != mover["city"]])
        mover["country"] = CITIES[mover["city"]]
    customers += [customer(rng, n, date(2025, 3, rng.randrange(2, 31))) for n in range(37, 41)]
    write_csv(folder / "crm/customers_2025-04-01.csv", customers)
    return customers


def write_erp(rng: random.Random, folder: Path) -> None:
    products = [
        {
            "sku": f"{100 + index:05}",
            "name": name,
            "price": f"{cents / 100:,.2f}".translate(str.maketrans(",.", ".,")),
            "grams": str(GRAMS[index]),
            "listed_on": f"{date(2020, 1, 1) + timedelta(days=rng.randrange(1500)):%d.%m.%Y}",
            "status": "ausgelistet" if name == "Rechen" else "aktiv",
        }
        for index, (name, cents) in enumerate(zip(PRODUCTS, CENTS, strict=True))
    ]
    write_csv(folder / "erp/products.csv", products, "cp1252", ";")


def write_stock(rng: random.Random, folder: Path) -> None:
    """The warehouse's database, with the units on hand of each product."""
    path = folder / "erp/warehouse.db"
    path.unlink(missing_ok=True)
    rows = [(f"{100 + n:05}", rng.randrange(200), f"2025-04-28 0{n}:30:00") for n in range(len(PRODUCTS))]
    with closing(sqlite3.connect(path)) as database, database:
        database.execute("PRAGMA page_size = 512")
        database.execute("CREATE TABLE stock (sku TEXT PRIMARY KEY, on_hand INTEGER, counted_at DATETIME)")
        database.executemany("INSERT INTO stock VALUES (?, ?, ?)", rows)


def write_shop(rng: random.Random, folder: Path) -> None:
    """Three months of orders. A month's file also pays and deletes orders that the month before left open."""
    (folder / "shop").mkdir(parents=True, exist_ok=True)
    still_open, last_id = [], 0
    for month in (2, 3, 4):
        events = [{**order, "status": "paid"} for order in still_open[1:]]
        events += [{**order, "op": "D"} for order in still_open[:1]]
        still_open = []
        for second in sorted(rng.sample(range(28 * 86400), 60)):
            last_id += 1
            product, quantity = rng.randrange(len(PRODUCTS)), rng.choice([1, 1, 1, 2, 3])
            order = {
                "id": last_id,
                "op": "U",
                "order_no": f"A-{1000 + last_id}",
                "customer_no": f"C{rng.randrange(1, 41 if month == 4 else 37):04}",
                "sku": f"{100 + product:05}",
                "quantity": quantity,
                "amount": CENTS[product] * quantity / 100,
                "status": rng.choices(["paid", "open", "cancelled"], [8, 1, 1])[0],
                "ordered_at": (datetime(2025, month, 1, tzinfo=UTC) + timedelta(seconds=second)).isoformat(),
            }
            events.append(order)
            if order["status"] == "open":
                still_open.append(order)
        last_id += 1
        events.append({**events[-1], "id": last_id})
        if month == 4:
            # A customer who is not in the CRM's export yet, so that the example has a warning to show.
            last_id += 1
            events.append(
                {
                    **events[-1],
                    "id": last_id,
                    "order_no": f"A-{1000 + last_id}",
                    "customer_no": "C0041",
                    "status": "paid",
                }
            )
        lines = "".join(json.dumps(event) + "\n" for event in events)
        (folder / f"shop/orders_2025-{month:02}.jsonl").write_bytes(lines.encode())


def write_accounts(rng: random.Random, folder: Path, customers: list[dict[str, str]]) -> None:
    """Who looks after which customer, by the ERP's own initials. One customer is listed under two people."""
    staff = [{"initials": initials, "no": f"E{n}", "name": name} for n, (initials, name) in enumerate(STAFF.items(), 1)]
    write_csv(folder / "erp/staff.csv", staff, "cp1252", ";")
    accounts = [{"customer_no": each["customer_no"], "manager": rng.choice(list(STAFF))} for each in customers[:12]]
    accounts.append({**accounts[6], "manager": next(other for other in STAFF if other != accounts[6]["manager"])})
    write_csv(folder / "erp/accounts.csv", accounts, "cp1252", ";")


def write_profiles(rng: random.Random, folder: Path, customers: list[dict[str, str]]) -> None:
    """What customers typed into the shop themselves, and the products that they watch."""
    profiles, watched = [], []
    for each in customers[2:10:2]:
        number, day = each["customer_no"], date(2025, 4, rng.randrange(2, 28))
        name, email = f"{each['first_name'][0]}. {each['last_name']}", f"{number.lower()}@example.net"
        profiles.append({"customer_no": number, "name": name, "email": email, "changed_at": f"{day} 18:30"})
        until = str(day + timedelta(days=30)) if rng.random() < 0.3 else ""
        watched.append({"customer_no": number, "sku": "00102", "below": "399.00", "since": str(day), "until": until})
    write_csv(folder / "shop/profiles.csv", profiles)
    write_csv(folder / "shop/watchlist.csv", watched)


def write_newsletter(folder: Path, customers: list[dict[str, str]]) -> None:
    """Subscribers have no customer number. One gives a known address, and others can only be told by name."""
    known, moved, typed = [each for each in customers[10:] if each["email"]][:3]
    subscribers = [
        (f"{known['first_name'][0]}. {known['last_name']}", known["email"].lower(), ""),
        (f"{typed['last_name']}, {typed['first_name']}".upper(), "", typed["city"]),
        (f"{moved['first_name']} {moved['last_name']}", "", ""),
        ("Noor Haddad", "noor@example.net", "Gent"),
    ]
    rows = [
        {"id": str(n), "name": name, "email": email, "city": city}
        for n, (name, email, city) in enumerate(subscribers, 1)
    ]
    write_csv(folder / "shop/newsletter.csv", rows)


def generate(folder: Path, seed: int = 7) -> None:
    rng = random.Random(seed)
    customers = write_crm(rng, folder)
    write_erp(rng, folder)
    write_shop(rng, folder)
    write_accounts(rng, folder, customers)
    write_profiles(rng, folder, customers)
    write_newsletter(folder, customers)
    write_stock(rng, folder)


if __name__ == "__main__":
    generate(Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parents[2] / "data")
