"""Importing ahead of a script, so that it starts at once."""
