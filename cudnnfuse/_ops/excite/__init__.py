"""The product of a squeezed norm's activation and a gate, with any add and activation after it."""
