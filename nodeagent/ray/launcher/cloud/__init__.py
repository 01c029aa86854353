"""`up` and `down` for a file whose hosts are a cloud's instances."""
