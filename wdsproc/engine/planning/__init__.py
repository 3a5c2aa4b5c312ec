"""Decide which shards need work, and commit the finished dataset."""
