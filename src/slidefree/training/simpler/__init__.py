"""The four-stage curriculum of SIMPLER."""
