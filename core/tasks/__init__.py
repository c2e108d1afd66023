"""What a model can be asked to do. A task has its settings, its samples and its own stages."""
