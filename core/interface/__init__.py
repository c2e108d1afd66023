"""The Python interface, and what it shows in a notebook and in a terminal."""
