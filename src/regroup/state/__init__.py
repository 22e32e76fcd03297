"""`regroup.State`: tensors to and from snapshot memory, and from there to disk."""
