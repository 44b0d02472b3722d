"""Reads users' data files into typed rows, each with its line. A value is converted exactly or refused.

A file takes four steps, which `data_file.py` ties together. Start there.

1. `compression.py` and `encoding.py` unpack it and bring text to UTF-8.
2. `formats.py` tells which reader it needs. This is the one place where a new format is added.
3. The reader (`delimited.py`, `json_file.py`, `parquet.py`, `workbook.py`) splits it into the cells of `cells.py`.
   `table/` finds the header and the footer of CSV files and sheets, and `nested_cells.py` unfolds declared JSON.
4. `converter.py` gives the cells their types, and `diagnosis.py` explains a value that does not convert.
"""
