"""Training the stainer and its baselines."""
