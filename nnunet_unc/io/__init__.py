"""Files: images with their geometry, label schemes, nnU-Net's folders, tables, and output folders."""
