"""The warehouse: the Parquet files of all tables, and the raw zone.

Start at `base.py`, the warehouse in a folder. `s3_warehouse.py` is the one in a bucket. It works through `s3.py`, which
also reads landing files and Iceberg's metadata, so that there is one S3 client with one set of credentials.
"""
