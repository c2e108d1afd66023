"""Prompts with their answers and no counterfactuals, which are enough to test a set of units."""
