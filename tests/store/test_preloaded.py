from itertools import product

import pytest
from projects import MORE

from forge_dagster.store.ledger.preloaded import PreloadedLedger


@pytest.mark.slow
def test_a_preloaded_ledger_gives_the_ledgers_answers_at_every_entry(shop):
    shop.release()
    shop.edit("transforms/parameters.yaml", "rate: 1", "rate: 2").remove("transforms/sales.yaml").release()
    shop.project.rollback(reason="Wrong rate")
    shop.write(MORE).build()
    shop.switch("less", new=True).remove("transforms/towns.sql").build()
    ledger = shop.project._workspace.store.ledger
    last = ledger.last_entry_id()
    assert any(entry.restores for _, entry in ledger.history())
    questions = list(product(["orders", "towns", "unknown"], range(last + 2)))
    expected = [(ledger.last_build(*each), ledger.state_at(*each)) for each in questions]
    for until in (0, last // 2, last):
        preloaded = PreloadedLedger(ledger, until)
        assert [(preloaded.last_build(*each), preloaded.state_at(*each)) for each in questions] == expected
