"""The parameter `$today`, which is the date of the run in UTC unless parameters.yaml has that name.

A step that uses it has the date itself among its `code`. So the ledger records it, and the step is stale the next day.
"""

from datetime import date

from forge_dagster.store.records import now

TODAY = "today"
#: The part of a step's `code` that holds the date.
TODAY_CODE = "$today"
#: The date in a unit test that gives none.
TEST_DATE = date(2000, 1, 1)


def today() -> date:
    return now().date()
