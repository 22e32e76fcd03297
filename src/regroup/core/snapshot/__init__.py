"""Snapshots: when one is whole, where it lies, and when it goes to disk."""
