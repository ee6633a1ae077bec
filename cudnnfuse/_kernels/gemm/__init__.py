"""GEMMs on the tensor cores, which the ops that hold a convolution share."""
