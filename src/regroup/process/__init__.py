"""Processes, signals and the channels between them."""
