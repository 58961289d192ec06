"""nnU-Net's own files: dataset.json and the plans, its folders, its splits, its readers and its .npz probabilities."""
