"""What several ops share. Everything else in `_ops` is an op."""
