"""Nuclei in 2D and 3D, with no learned model."""
