"""The depthwise skeleton: a sliding window in registers, with a norm and activation in its load."""
