"""Stores, groups and their evidence. Every private name of torch that we use is here."""
