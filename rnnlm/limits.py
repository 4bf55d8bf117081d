"""Input past these limits is refused. They stand far above real use; docs/limits.md lists them."""

MIN_CORPUS_TOKENS = 20
MIN_TRAIN_TOKENS = 2

MAX_VOCABULARY = 1_200_000  # every Unicode character fits
MAX_TOKEN_BYTES = 1024
MAX_JSON_BYTES = 64 << 20
MAX_LAYERS = 1000
MAX_CONTEXT = 16_384
MAX_PARAMETERS = 4_000_000_000
MAX_T7_OBJECTS = 5_000_000
MAX_MASK_MATCH = 1_000_000
MAX_COMBINING_MARKS = 1000
