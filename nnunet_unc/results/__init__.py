"""The stored format of a result, and its readers."""
