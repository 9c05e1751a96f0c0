"""Figures and pages, from plain results."""
