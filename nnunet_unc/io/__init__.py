"""Images with their geometry, label schemes, nnU-Net's folders, and tables."""
