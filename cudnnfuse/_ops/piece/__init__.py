"""A piece of a concatenation, copied to its place and enlarged on the way."""
