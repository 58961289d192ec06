"""The conformal bounds on a mask: intervals for its volume and its number of lesions, and the generous mask."""
