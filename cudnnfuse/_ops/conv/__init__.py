"""Torch's convolution with our backward, and what the ops that hold a convolution share."""
