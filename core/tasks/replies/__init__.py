"""A habit of whole replies: the units that cause it, and whether switching them off takes it out."""
