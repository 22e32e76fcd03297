"""A rank's start and end."""
