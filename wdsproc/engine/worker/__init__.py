"""The worker process, which turns input shards into output shards."""
