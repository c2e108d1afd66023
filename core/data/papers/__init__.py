"""The inputs of the two published studies: words with typos, and arithmetic problems."""
