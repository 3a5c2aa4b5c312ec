"""Bytes on local and remote storage."""
