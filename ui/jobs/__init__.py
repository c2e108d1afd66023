"""Work that runs in the background, so that the script never waits for a model."""
