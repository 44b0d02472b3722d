"""The time that the console takes for a page, as a ratio to the same page with the fewest objects."""

import argparse
import statistics
import subprocess
import sys
import time
from hashlib import md5
from pathlib import Path
from tempfile import TemporaryDirectory

import objects
import requests
from measure import FORGE, print_table, run, write

PAGES = {
    "An object": "object/Customer?key={}",
    "A list": "objects/Customer?page=2",
    "A sorted list": "objects/Customer?order=-town&page=2",
    "A search": "search?q={}",
    "A search that finds all": "search?q=town",
}
REQUESTS = 9
#: The keys lie in no order, so that no statistics find an object. Each refers to another, and has identity.
CHANGES = {
    "{number: number,": "{number: {sql: 'md5(number)[:12]'}, referrer: {sql: \"md5('C' || visits)[:12]\"},",
    "key: number\n": "key: number\nidentity: {}\n",
    "  town: {type": "  referrer: {type: reference, to: Customer, resolve: latest}\n  town: {type",
}
LINK = "{link: referred, between: [Customer, Customer], cardinality: one_to_many, via: Customer.referrer}"


def measure(size: int) -> list[float]:
    """The objects come from two sources, and 1% of their records have changed since the first build."""
    with TemporaryDirectory() as temporary, requests.Session() as session:
        [(file, ontology)] = (each for each in objects.PROJECT.items() if each[0] != "forge.yaml")
        for old, new in CHANGES.items():
            ontology = ontology.replace(old, new)
        folder = write(Path(temporary), {**objects.PROJECT, file: ontology, "ontology/link.yaml": LINK})
        session.trust_env = False
        for delivery in range(2):
            objects.deliver(folder, size, delivery)
            run(folder, FORGE, "build")
        with subprocess.Popen(
            [FORGE, "console", "--port", "0"], cwd=folder, stdout=subprocess.PIPE, text=True
        ) as server:
            try:
                session.get(address := server.stdout.readline().strip())
                # The server indexes the objects in the background after it has started.
                time.sleep(size / 50_000)

                def seconds(page: str, number: int) -> float:
                    key, start = md5(f"C{size * number // REQUESTS}".encode()).hexdigest()[:12], time.monotonic()
                    answer = session.get(address.partition("?")[0] + page.format(key))
                    if not answer.ok or "/object/Customer?key=" not in answer.text:
                        sys.exit(f"{answer.url} shows no object.")
                    return time.monotonic() - start

                return [statistics.median(seconds(page, n) for n in range(REQUESTS)) for page in PAGES.values()]
            finally:
                server.terminate()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("objects", type=int, nargs="+")
    times = {size: measure(size) for size in parser.parse_args().objects}
    least = times[min(times)]
    print(f"With {min(times):,} objects they took {', '.join(f'{each:.2f}' for each in least)} seconds.\n")
    rows = ([f"{size:,}", *(one / other for one, other in zip(own, least, strict=True))] for size, own in times.items())
    print_table(["Objects", *PAGES], rows)
