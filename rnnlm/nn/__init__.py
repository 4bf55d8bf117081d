"""The model and its layers, as PyTorch modules."""

from rnnlm.nn.layers import GRIDGRU, GRU, LSTM, RNN

__all__ = ["GRIDGRU", "GRU", "LSTM", "RNN"]
