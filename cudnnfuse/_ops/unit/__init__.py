"""A convolution with its norm, add and activation. Its output is never stored if it is 1x1."""
