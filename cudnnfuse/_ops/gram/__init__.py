"""A training norm of a 1x1 convolution, both ways, from the input's Gram matrix."""
