"""Snapshot memory to disk, and back."""
