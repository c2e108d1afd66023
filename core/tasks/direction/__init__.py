"""One direction in the residual stream that tells two sets of texts apart, and whether it steers."""
