"""The keys under which the states of a raw table and of its source remember how they were made.

They are stored in `TableState.notes`, so their values never change.
"""

#: Raw table: how many accepted deliveries it covers. They are those with the numbers from 1 to this.
DELIVERY_COUNT_NOTE = "deliveries"
#: Raw table: the type of each column that came from a file, or None for a column that has had no value yet.
COLUMNS_NOTE = "columns"
#: Raw table: the source's columns and its Iceberg fields. Only set while they differ from the raw table's.
SOURCE_COLUMNS_NOTE = "source_columns"
SOURCE_FIELDS_NOTE = "source_fields"
#: Raw table: an id that changes whenever all archived files are read again, since that may change old rows.
READ_ID_NOTE = "reading"
#: Raw table with withdrawals: the columns of the last delivery that is not withdrawn, as it was last read.
PREVIOUS_COLUMNS_NOTE = "usual"
#: Raw table: the columns of the key, if it is known that no two rows share one. It spares the source that check.
UNIQUE_KEY_NOTE = "unique_key"
#: Both tables: the numbers of the deliveries that the source leaves out.
WITHDRAWN_NOTE = "withdrawn"
