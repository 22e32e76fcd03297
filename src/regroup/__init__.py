"""Abort, diagnose and restart distributed PyTorch jobs."""

__version__ = "0.1.0"
