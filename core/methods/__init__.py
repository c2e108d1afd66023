"""The measurements. A routine is a function of a model and plain arguments that returns arrays."""
