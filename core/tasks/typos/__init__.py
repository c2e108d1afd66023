"""The typo study: Δ scores of neurons and heads."""
