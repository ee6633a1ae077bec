"""A max-pool that no norm has taken in, on channels-last maps."""
