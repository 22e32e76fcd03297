"""Tensors and values to snapshot memory, and back."""
