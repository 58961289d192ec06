"""The regression of uncertainty on size and on features, and its scores."""
