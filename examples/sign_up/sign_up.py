"""Signs someone up for Acme's newsletter, without making a second customer of one who exists.

    FORGE_URL=http://127.0.0.1:3001 FORGE_TOKEN=... python sign_up.py "Ada Byron" ada@example.org London

It needs the package that `forge client python --output acme_client --role website` writes, and not FORGE.
"""

import argparse
import os
import sys

from acme_client import Client, ClientError


def sign_up(client: Client, name: str, email: str, city: str) -> str:
    """Subscribe the customer that these values are about, or else add one. Return what was done."""
    email = email.strip().lower()
    matches = client.objects.Customer.match(name=name, email=email, city=city, limit=1)
    if not (matches and matches[0].is_match):
        added = client.actions.add_customer(name=name, email=email, city=city, reason="Signed up")
        return f"Added the customer {added.key}."

    customer = client.objects.Customer.get(matches[0].key)
    if customer.subscribed:
        return f"The customer {customer.key} is subscribed already."
    client.actions.subscribe(customer.key, reason="Signed up")
    return f"Subscribed the customer {customer.key}."


def main() -> None:
    parser = argparse.ArgumentParser(description="Sign someone up for the newsletter.")
    for field in ("name", "email", "city"):
        parser.add_argument(field)
    given = parser.parse_args()
    if not os.environ.get("FORGE_TOKEN"):
        parser.error("Set FORGE_TOKEN to a token of the role website.")
    client = Client(os.environ.get("FORGE_URL", "http://127.0.0.1:3001"), os.environ["FORGE_TOKEN"])
    try:
        print(sign_up(client, given.name, given.email, given.city))
    except ClientError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
