"""The values that every layer shares: formats, activations, gates, QTensor and argument checks."""
