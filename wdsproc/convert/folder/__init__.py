"""`wdsproc pack folder`: loose files, grouped by stem, to shards."""
