"""Circuits of edges: the stage `edges`, which finds one, and `graph`, which measures one from a file."""
