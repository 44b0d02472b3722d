"""Reads and writes Iceberg's two kinds of Avro file: manifests and manifest lists.

pyiceberg's own classes convert the file's schema anew for each file, which takes ten times as long as a few records
do. These subclasses do that once for each schema.
"""

import json
import os
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, Generic, Self, TypeVar

from pyiceberg import manifest
from pyiceberg.avro import file as avro
from pyiceberg.avro.codecs import AVRO_CODEC_KEY
from pyiceberg.avro.decoder import new_decoder
from pyiceberg.avro.reader import Reader
from pyiceberg.avro.resolver import construct_reader, construct_writer, resolve_reader
from pyiceberg.io import InputFile, OutputFile
from pyiceberg.schema import Schema
from pyiceberg.typedef import Record
from pyiceberg.utils.schema_conversion import AvroSchemaConversion

R = TypeVar("R", bound=Record)

_SCHEMA_KEY = "avro.schema"
_HEADER_READER = construct_reader(avro.META_SCHEMA, {-1: avro.AvroFileHeader})
_HEADER_WRITER = construct_writer(avro.META_SCHEMA)


class AvroFormat(Generic[R]):
    """One kind of Avro file, whose records are of the class `R`."""

    def __init__(self, name: str, schema: Schema, classes: dict[int, Any], enums: dict[int, Any]) -> None:
        """`classes` and `enums` give the Python type of a field by its id. The id -1 stands for the whole record."""
        self._schema, self._classes, self._enums = schema, classes, enums
        self.writer = construct_writer(schema)
        self.schema_json = json.dumps(AvroSchemaConversion().iceberg_to_avro(schema, schema_name=name))
        self.reader_for = cache(self._make_reader)

    def read(self, file: InputFile) -> list[R]:
        with _Input(file, self) as records:
            return list(records)

    def write(self, file: OutputFile, metadata: Mapping[str, str], records: Sequence[R]) -> None:
        with _Output(file, self, metadata) as output:
            output.write_block(list(records))

    def _make_reader(self, schema_json: str) -> Reader:
        written = AvroSchemaConversion().avro_to_iceberg(json.loads(schema_json))
        return resolve_reader(written, self._schema, self._classes, self._enums)


class _Input(avro.AvroFile[R]):
    def __init__(self, file: InputFile, kind: AvroFormat[R]) -> None:
        super().__init__(file)
        self._kind = kind

    def __enter__(self) -> Self:
        with self.input_file.open() as stream:
            self.decoder = new_decoder(stream.read())
        self.header = _HEADER_READER.read(self.decoder)
        if _SCHEMA_KEY not in self.header.meta:
            raise ValueError(f"{self.input_file.location} has no Avro schema")
        self.reader = self._kind.reader_for(self.header.meta[_SCHEMA_KEY])
        return self


class _Output(avro.AvroOutputFile[R]):
    def __init__(self, file: OutputFile, kind: AvroFormat[R], metadata: Mapping[str, str]) -> None:
        self.output_file, self.writer = file, kind.writer
        self.sync_bytes = os.urandom(avro.SYNC_SIZE)
        self.metadata = {**metadata, _SCHEMA_KEY: kind.schema_json, AVRO_CODEC_KEY: "deflate"}

    def _write_header(self) -> None:
        _HEADER_WRITER.write(self.encoder, avro.AvroFileHeader(avro.MAGIC, self.metadata, self.sync_bytes))


#: A manifest of a table without partitions, in version 2 of Iceberg's format.
MANIFEST: AvroFormat[manifest.ManifestEntry] = AvroFormat(
    "manifest_entry",
    manifest.MANIFEST_ENTRY_SCHEMAS[2],
    classes={-1: manifest.ManifestEntry, 2: manifest.DataFile},
    enums={0: manifest.ManifestEntryStatus, 101: manifest.FileFormat, 134: manifest.DataFileContent},
)
MANIFEST_LIST: AvroFormat[manifest.ManifestFile] = AvroFormat(
    "manifest_file",
    manifest.MANIFEST_LIST_FILE_SCHEMAS[2],
    classes={-1: manifest.ManifestFile, 508: manifest.PartitionFieldSummary},
    enums={517: manifest.ManifestContent},
)
