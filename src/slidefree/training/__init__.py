"""One training loop, and an objective and a recipe for each method."""
