"""The queue of pairs that may be one object, and the page that shows how well matching does."""

from math import log2

from forge_dagster.console.context import RequestContext, Row
from forge_dagster.core.errors import ErrorCode, ForgeError
from forge_dagster.core.quoting import literal
from forge_dagster.core.table_names import Namespace, TableName
from forge_dagster.ontology.matching.spec import Match
from forge_dagster.ontology.model import TypeModel
from forge_dagster.services.decisions import confirmation_refusal
from forge_dagster.services.evaluation import evaluate_in_session
from forge_dagster.services.objects.visible import VisibleObjects
from forge_dagster.services.pages import Page, Paging
from forge_dagster.services.review_queue import ORDERS, with_teaching_value_sql

_UPCOMING_REVIEWS = 6
#: A dataset with either set of columns can hold true answers.
_ANSWER_COLUMNS = ({"record", "cluster"}, {"left_record", "right_record"})


def reviews(context: RequestContext) -> Row:
    """One pair to a page. After a form that was refused or undone, that form's pair stays in view."""
    order_name = "teaching" if context.params.get("order") == "teaching" else "likeliest"
    order = ORDERS[order_name]
    queue = with_teaching_value_sql(context.open_reviews) if order_name == "teaching" else context.open_reviews
    rows = (
        f"FROM {context.engine.materialize(f'SELECT *, row_number() OVER (ORDER BY {order}) AS place FROM ({queue})')}"
    )
    total = context.engine.count(rows)
    paging = context.paging(size=1).within(total)
    pair = _pair_of_form(context, rows) or _pair_of_form(context, context.system_table("reviews"))
    pair = pair or next(iter(context.rows(f"{rows} WHERE place = {paging.number}")), None)
    values: Row = {"order": order_name, "matched_types": _matched_types(context)}
    if pair is None:
        return values

    published = context.session.tables.published[Namespace.OBJECTS.table(pair["type"])]
    model = published.model
    match_model = published.pinned_state(model.side_table("model"))
    is_open = "place" in pair
    may_decide = is_open and context.policy.can_decide_matches(model.table)
    refusal = None
    if may_decide:
        refusal = confirmation_refusal(context.session, model.name, pair["left_record"], pair["right_record"])
    place = pair["place"] if is_open else paging.number - 1
    return values | {
        "queue": Page([pair], total, Paging(place, 1)),
        "pair": pair,
        "is_open": is_open,
        "masked": context.policy.mask_of(model.table).properties,
        "match": Match.model_validate(match_model.notes["match"]) if match_model else None,
        "prior": _prior_of(pair),
        "others": _values_not_compared(context, model, pair),
        "upcoming": context.rows(f"{rows} WHERE place > {place} ORDER BY place LIMIT {_UPCOMING_REVIEWS}"),
        "may_decide": may_decide,
        "obstacle": refusal.problems[0] if refusal else None,
    }


def _pair_of_form(context: RequestContext, rows: str) -> Row | None:
    typed = context.typed
    if not {"type", "left", "right"} <= typed.keys():
        return None
    given = literal([typed["type"], typed["left"], typed["right"]])
    return next(iter(context.rows(f"FROM ({rows}) WHERE [type, left_record, right_record] = {given}")), None)


def _matched_types(context: RequestContext) -> list[str]:
    """Return the types whose matching the visitor may evaluate."""
    names = []
    for model in context.types:
        state = context.session.tables.published[model.table].pinned_state(model.side_table("model"))
        mask = context.policy.mask_of(model.table)
        if state and not mask.key and not mask.record and mask.properties.isdisjoint(state.notes["match"]["compare"]):
            names.append(model.name)
    return names


def _prior_of(pair: Row) -> float | None:
    """Return the bits that a pair had before its evidence, unless some of that is masked."""
    weights = [evidence["weight"] for evidence in pair["evidence"]]
    probability = pair["probability"]
    if None in weights or not 0 < probability < 1:
        return None
    return float(log2(probability / (1 - probability)) - sum(weights))


def _values_not_compared(context: RequestContext, model: TypeModel, pair: Row) -> list[tuple[str, object, object]]:
    """Return the other properties of a pair's two objects, each with its left and its right value."""
    visible = VisibleObjects.of(context.session, model.name)
    objects = visible.values_of(filter(None, [pair["left_object"], pair["right_object"]]), visible.properties)
    left = objects.get(pair["left_object"], {})
    right = objects.get(pair["right_object"], {})
    left_out = {evidence["property"] for evidence in pair["evidence"]} | set(model.keys)
    return [(name, left.get(name), right.get(name)) for name in left | right if name not in left_out]


def quality(context: RequestContext) -> Row:
    """Precision, recall and F1 by threshold, against people's decisions or the dataset that `against` names."""
    model = context.requested_type()
    datasets = [
        name
        for name, state in sorted(context.session.time.head.states.items())
        if TableName.parse(name).namespace is Namespace.DATASETS
        and any(columns <= {column.lower() for column in state.columns} for columns in _ANSWER_COLUMNS)
    ]
    values = {"model": model, "datasets": datasets}
    try:
        evaluation = evaluate_in_session(context.session, model.name, context.params.get("against") or None)
    except ForgeError as error:
        if error.code is not ErrorCode.NOT_FOUND:
            raise
        return values | {"problem": error.problems[0]}
    return values | {"evaluation": evaluation}
