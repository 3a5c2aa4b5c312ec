"""`wdsproc pack motion`: motion clips and their captions to shards."""
