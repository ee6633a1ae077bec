"""A convolution that is added to a pyramid's coarser level. Forward is a unit with no norm."""
