"""The records that cross a socket."""
