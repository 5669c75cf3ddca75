"""The trace model, and a reader or writer for each format."""
