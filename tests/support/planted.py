"""Searches every file of a store for planted values, in whatever encoding the file has."""

import gzip
import io
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq
from pyiceberg.avro.file import AvroFile
from pyiceberg.io.pyarrow import PyArrowFileIO

#: A project for the source `s`.
TWO_PEOPLE = {
    "data/1.csv": "id,name\n1,Quillfeather\n2,Voss\n",
    "transforms/clean.sql": "SELECT id, upper(name) AS name FROM s",
    "ontology/person.yaml": """
        {object: Person, key: id, properties: {id: {type: text}, name: {type: text}}}
        ---
        {mapping: crm, object: Person, reads: clean, key: id, properties: {id: id, name: name}}
        ---
        {action: rename, object: Person@1, parameters: {name: text}, set: {name: $name}}
        """,
}


def decoded(path):
    """The bytes of a file, followed by what they decode to."""
    content = path.read_bytes()
    if content.startswith(b"PAR1"):
        columns = (column for column in pq.ParquetFile(path).read().columns if not pa.types.is_temporal(column.type))
        return content + str([column.to_pylist() for column in columns]).encode()
    if content.startswith(b"\x1f\x8b"):
        return gzip.decompress(content)
    if content.startswith(b"PK"):
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            return b"".join(map(archive.read, archive.namelist()))
    if content.startswith(b"Obj\x01"):
        with AvroFile(PyArrowFileIO().new_input(str(path))) as records:
            return str(list(records)).encode()
    return content.replace(b"\0", b"")


def holders(folder, *values):
    """The files under a folder that hold any of the values, in any case."""
    files = {path: decoded(path).lower() for path in folder.rglob("*") if path.is_file()}
    return sorted(
        f"{path.relative_to(folder)}: {value}"
        for path, content in files.items()
        for value in values
        if value.lower().encode() in content
    )
