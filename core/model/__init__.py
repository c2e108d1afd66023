"""What is known of a model without its weights: its name, files, size, tokens and units."""
