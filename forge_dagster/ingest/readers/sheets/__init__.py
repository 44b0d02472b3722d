"""Opens a workbook, and gives the values of its sheets row by row.

calamine reads xlsx, xls and ods, several times faster than openpyxl. But it shows neither formulas nor number formats,
makes a float of every number, and holds a whole sheet in memory. So `archive.py` looks at the XML of an xlsx workbook
first, and one in which any of that matters is read with openpyxl.
"""
