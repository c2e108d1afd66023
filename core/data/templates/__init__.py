"""Templates with slots, from which pairs are drawn. The built-in tasks are such templates."""
