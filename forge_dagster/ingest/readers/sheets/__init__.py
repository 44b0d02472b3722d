"""Opens a workbook, and gives the values of its sheets row by row.

calamine reads xlsx and ods, several times faster than openpyxl. But it shows neither formulas nor number formats,
makes a float of every number, and holds a whole sheet in memory. So `archive.py` looks at the XML of an xlsx workbook
first, and one in which any of that matters is read with openpyxl. An xls workbook cannot be looked at in that way, and
has at most 65,536 rows, so xlrd reads all of them.
"""
