"""Batch norm, or a given scale and bias, with the pointwise steps around it; see formula.py."""
