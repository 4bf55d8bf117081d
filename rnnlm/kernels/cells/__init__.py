"""Each cell adds its forward or backward step to a `Plan`. See `base.Cell`."""

from rnnlm.kernels.cells import gridgru, gru, lstm, rnn
from rnnlm.kernels.cells.base import Cell

CELLS: dict[str, Cell] = {"GRIDGRU": gridgru, "GRU": gru, "LSTM": lstm, "RNN": rnn}
