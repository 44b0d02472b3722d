from forge_dagster.core.errors import Location, Problem
from forge_dagster.core.reasons import ReasonCode, describe, reasons_of_first_release


def test_a_sentence_of_the_first_release_reads_the_same_as_reasons():
    sentence = "checked again: {orders} changed; the result is unchanged"
    reasons = reasons_of_first_release(sentence)
    assert [reason.code for reason in reasons] == [ReasonCode.UNCLASSIFIED, ReasonCode.RESULT_UNCHANGED]
    assert describe(reasons) == sentence


def test_a_problem_keeps_the_attributes_of_the_first_release():
    problem = Problem("Wrong.", Location("a.sql", 3), "Mend it.")
    assert (problem.what, problem.place.file, problem.place.line, problem.hint) == ("Wrong.", "a.sql", 3, "Mend it.")
