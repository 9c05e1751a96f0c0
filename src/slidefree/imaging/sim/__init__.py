"""Optical sectioning by structured illumination: from raw three-phase fields to a mosaic."""
