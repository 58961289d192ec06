"""Which scans can be used unseen. This needs no reference."""
