"""Aligning two images of one tissue across modalities: a global search, then block matching from coarse to fine."""
