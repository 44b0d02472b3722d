"""The route that runs a named query."""

import tempfile
from functools import partial

import pyarrow as pa
from starlette.background import BackgroundTask
from starlette.responses import Response, StreamingResponse

from forge_dagster.api import inputs
from forge_dagster.api.call import Call, Json, Route, named
from forge_dagster.api.inputs import as_text
from forge_dagster.api.limits import MAX_QUERY_ROWS
from forge_dagster.core.errors import ErrorCode, InvalidError
from forge_dagster.services.query import prepare_query
from forge_dagster.sql.engine import Engine

ARROW_STREAM = "application/vnd.apache.arrow.stream"
_CHUNK_BYTES = 1 << 20


def run_query(call: Call, given: inputs.QueryRun) -> Json | Response:
    name = named("query", call.path["name"], call.workspace.compiled().consumers.queries)
    arguments = {parameter: as_text(value) for parameter, value in given.parameters.items()}
    with prepare_query(call.workspace, name, given.valid_at, given.known_at, call.role, arguments) as (engine, query):
        if ARROW_STREAM in call.headers.get("Accept", ""):
            return _arrow_response(engine, query)
        rows = engine.records(f"FROM ({query}) LIMIT {MAX_QUERY_ROWS + 1}")
    if len(rows) > MAX_QUERY_ROWS:
        message = f"A result has at most {MAX_QUERY_ROWS:,} rows as JSON."
        raise InvalidError(message, hint=f"Send Accept: {ARROW_STREAM}.", code=ErrorCode.LIMIT_EXCEEDED)
    return {"items": rows}


def _arrow_response(engine: Engine, query: str) -> Response:
    """Write all rows to a file first. So an error still has its status, and a slow reader holds no engine."""
    file = tempfile.SpooledTemporaryFile(16 * _CHUNK_BYTES)  # noqa: SIM115
    with engine.translate_errors(query):
        result = engine.connection.sql(query)
        batches = result.to_arrow_reader()
        with pa.ipc.new_stream(pa.PythonFile(file, "w"), batches.schema) as writer:
            for batch in batches:
                writer.write_batch(batch)
    file.seek(0)
    chunks = iter(partial(file.read, _CHUNK_BYTES), b"")
    return StreamingResponse(chunks, 200, {"Cache-Control": "no-store"}, ARROW_STREAM, BackgroundTask(file.close))


ROUTES = [Route("POST", "/queries/{name}", run_query, inputs.QueryRun)]
