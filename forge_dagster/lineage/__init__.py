"""Which columns a column is made from, and which rows a row."""
