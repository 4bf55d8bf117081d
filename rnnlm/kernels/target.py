"""The shape of the vector unit that Numba compiles for."""

from llvmlite import binding
from numba.core import codegen, config

_FEATURES = (
    codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
).split(",")

IS_X86 = binding.get_process_triple().startswith("x86_64")
HAS_BF16 = "+avx512bf16" in _FEATURES

# Floats in a register.
LANES = 16 if "+avx512f" in _FEATURES else 8 if "+avx" in _FEATURES else 4

# A tile of a product stays in registers: 6 rows by 2 vectors if there are 16, by 4 if 32.
TILE_ROWS = 6
TILE_VECTORS = 2 if IS_X86 and LANES < 16 else 4

# Weights are packed in panels of this many columns: the width of a tile.
PANEL = LANES * TILE_VECTORS
