"""Running the models on whole slides and volumes."""
