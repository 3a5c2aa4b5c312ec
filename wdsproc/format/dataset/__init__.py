"""A folder of shards, its `dataset_info.json`, and the records of the runs that wrote it."""
