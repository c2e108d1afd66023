"""From a model's name, or a model that the user holds, to one that has passed the self-check."""
