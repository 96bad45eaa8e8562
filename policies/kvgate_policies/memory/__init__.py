"""What a model takes of a GPU: weights, cache, activations, and whether it then serves."""
