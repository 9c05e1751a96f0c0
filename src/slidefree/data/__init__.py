"""Training data: builders for `datasets`, and the tissue simulator."""
