"""Batched passes through a loaded model, with some of its values read or changed."""
