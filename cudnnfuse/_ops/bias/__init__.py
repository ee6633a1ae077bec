"""A convolution's bias where no norm takes it, and the gradient's way into that convolution."""
