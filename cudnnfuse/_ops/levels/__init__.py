"""A sum of maps of several resolutions, as in HRNet and feature pyramids."""
