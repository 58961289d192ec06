"""What training and inference share: reading checkpoints, building a network from its plans, and dropout."""
