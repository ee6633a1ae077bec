"""The batch-norm skeleton: sum a slice of the channels, wait at a barrier, then apply."""
