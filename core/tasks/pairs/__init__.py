"""The user's own pairs, and the built-in tasks that are templates of pairs."""
