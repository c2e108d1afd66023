"""Why the model said one token after one prompt."""
