"""The measurements, and the arithmetic that turns their arrays into effects."""
