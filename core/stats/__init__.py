"""Intervals, tests against controls, and the sentences that a test's verdict allows."""
