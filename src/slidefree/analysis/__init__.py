"""From tile features to answers: slide classes, tissue clusters and similar tiles."""
