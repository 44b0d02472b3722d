import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from forge_dagster.config.read_settings import ReadSettings
from forge_dagster.ingest.readers.data_file import DataFile


@pytest.fixture
def read(engine, tmp_path):
    def read(content, columns=None, name="f.csv", **settings):
        if isinstance(content, pa.Table):
            pq.write_table(content, tmp_path / name)
        else:
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        with engine.scratch():
            file = DataFile(engine, tmp_path / name, name, ReadSettings(**settings), columns or {})
            return engine.arrow(f"FROM {file.read(engine.materialize)} ORDER BY _line").to_pylist()

    return read
