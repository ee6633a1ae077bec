"""A layer of a dense block: it adds a feature to the block's buffer, and normalises them all."""
