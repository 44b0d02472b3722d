"""Maps the rows of datasets to records."""
