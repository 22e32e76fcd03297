"""The kinds of object that a State keeps."""
