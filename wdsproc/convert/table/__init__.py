"""`wdsproc pack table`: the rows of Parquet, CSV, TSV and JSON Lines files, to shards."""
