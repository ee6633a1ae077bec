"""Bare convolutions, and what the ops that hold a convolution share."""
