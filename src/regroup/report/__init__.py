"""Incidents, put into words and files."""
