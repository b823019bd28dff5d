"""Bytes at rest: atomic files, locks, manifests, compressed and remote bytes, and the Hub."""
