"""Read, index and write tar files."""
