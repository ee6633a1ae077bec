"""The convolution that `resnet_unit` runs ahead of its norm. It is always torch's."""
