"""Simulated glandular tissue with a known ground truth, imaged four ways. Lengths are in µm throughout."""
