"""Parses Torch7's binary serialisation into plain data. Nothing in the file is ever run.

Every length is checked against the bytes that are left, so a damaged file costs no more time or
memory than a whole one.
"""

import struct
from dataclasses import dataclass
from typing import Any

import numpy as np

from rnnlm.checkpoint import storage
from rnnlm.limits import MAX_T7_OBJECTS

_NIL, _NUMBER, _STRING, _TABLE, _TORCH, _BOOLEAN, _FUNCTION = range(7)
_RECURSIVE_FUNCTIONS = (7, 8)
_MAX_NESTING = 100
_MAX_DIMENSIONS = 16

_ELEMENTS = {
    "Byte": "u1", "Char": "i1", "Short": "<i2", "Int": "<i4", "Long": "<i8",
    "Half": "<f2", "Float": "<f4", "Double": "<f8", "": "<f4",
}  # fmt: skip
# torch.CudaTensor and torch.ClTensor hold floats, and are written like the CPU's.
_TYPES = {
    f"torch.{device}{element}{form}": (form, np.dtype(code))
    for device in ("", "Cuda", "Cl")
    for element, code in _ELEMENTS.items()
    for form in ("Tensor", "Storage")
}


@dataclass(eq=False)
class Instance:
    """An object of a Lua class, such as nn.LSTM."""

    name: str
    fields: Any = None


def parse(content: bytes) -> Any:
    """Tables become dicts, strings bytes, and functions None. Raises ValueError."""
    return _Parser(content).value(0)


class _Parser:
    def __init__(self, content: bytes) -> None:
        self._content, self._position = memoryview(content), 0
        self._seen: dict[int, Any] = {}
        self._objects = 0

    def value(self, nesting: int) -> Any:
        self._objects += 1
        if self._objects > MAX_T7_OBJECTS or nesting > _MAX_NESTING:
            raise ValueError("it has too many objects, or nests them too deeply")
        kind = self._number("<i")
        if kind == _NIL:
            return None
        if kind == _NUMBER:
            return self._number("<d")
        if kind == _STRING:
            return self._string()
        if kind == _BOOLEAN:
            return self._number("<i") == 1
        if kind == _FUNCTION:
            return self._skip_function(nesting)
        if kind not in (_TABLE, _TORCH, *_RECURSIVE_FUNCTIONS):
            raise ValueError(f"byte {self._position - 4} does not start a Torch7 object")
        index = self._number("<i")
        if index not in self._seen:
            self._seen[index] = None
            if kind == _TABLE:
                self._read_table(index, nesting)
            elif kind == _TORCH:
                self._read_instance(index, nesting)
            else:
                self._skip_function(nesting)
        return self._seen[index]

    def _take(self, size: int) -> memoryview:
        if not 0 <= size <= len(self._content) - self._position:
            raise ValueError("it ends too soon")
        self._position += size
        return self._content[self._position - size : self._position]

    def _number(self, form: str) -> Any:
        return struct.unpack(form, self._take(struct.calcsize(form)))[0]

    def _string(self) -> bytes:
        return bytes(self._take(self._number("<i")))

    def _skip_function(self, nesting: int) -> None:
        self._string()  # its byte code
        self.value(nesting + 1)  # its upvalues

    def _read_table(self, index: int, nesting: int) -> None:
        table: dict[Any, Any] = {}
        self._seen[index] = table
        for _ in range(self._number("<i")):
            key, value = self.value(nesting + 1), self.value(nesting + 1)
            if isinstance(key, bytes | float):
                table[key] = value

    def _read_instance(self, index: int, nesting: int) -> None:
        version = self._string()
        name = (self._string() if version.startswith(b"V ") else version).decode("latin-1")
        if name not in _TYPES:
            instance = self._seen[index] = Instance(name)
            instance.fields = self.value(nesting + 1)
            return
        form, dtype = _TYPES[name]
        if form == "Storage":
            self._seen[index] = np.frombuffer(
                self._take(self._number("<q") * dtype.itemsize), dtype
            )
            return
        dimensions = self._number("<i")
        if not 0 <= dimensions <= _MAX_DIMENSIONS:
            raise ValueError(f"a tensor has {dimensions} dimensions")
        numbers = [self._number("<q") for _ in range(2 * dimensions + 1)]
        flat = self.value(nesting + 1)
        self._seen[index] = Tensor(flat, numbers[:dimensions], numbers[dimensions:-1], numbers[-1])


@dataclass(eq=False)
class Tensor:
    """Checked only when it is used: Torch leaves odd shapes in buffers that nobody reads."""

    flat: Any
    size: list[int]
    stride: list[int]
    offset: int  # from 1

    def array(self) -> np.ndarray[Any, Any]:
        if not isinstance(self.flat, np.ndarray) or not self.size:
            raise ValueError("a tensor of weights is empty")
        return storage.view(self.flat, self.size, self.stride, self.offset - 1)
