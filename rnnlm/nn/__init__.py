"""Layers and the model, as PyTorch modules. Sequences are time-major: (steps, rows, ...)."""
