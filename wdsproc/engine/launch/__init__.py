"""The parent process's side of a run: start workers, and hand them shards."""
