"""`python -m benchmarks.jobs NAME ARGUMENT…` does one job, and prints its tokens a second.

A job runs twice or more, for a second or more, and its best time counts. Late imports keep its
memory its own.
"""

import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

Job = Callable[[], int]


def sample(checkpoint: str, rows: str, length: str) -> Job:
    import rnnlm

    model = rnnlm.load(checkpoint)
    return lambda: len([*model.generate_many(int(rows), length=int(length))]) * int(length)


def sample_on_onnx_runtime(path: str, rows: str, length: str, threads: str) -> Job:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = int(threads)
    session, random = onnxruntime.InferenceSession(path, options), np.random.default_rng()
    shapes = {part.name: (int(rows), part.shape[1]) for part in session.get_inputs()[1:]}

    def job() -> int:
        feed = {name: np.zeros(shape, np.float32) for name, shape in shapes.items()}
        feed["tokens"] = np.zeros((1, int(rows)), np.int64)
        # Adding Gumbel noise, drawn beforehand, is the quickest exact way to sample in NumPy.
        size = int(length), int(rows), session.get_outputs()[0].shape[-1]
        for noise in -np.log(random.standard_exponential(size, np.float32)):
            logits, *state = session.run(None, feed)
            feed.update(zip(shapes, state, strict=True), tokens=(logits + noise).argmax(-1))
        return int(rows) * int(length)

    return job


def score(checkpoint: str, path: str, length: str) -> Job:
    import rnnlm

    model, text = rnnlm.load(checkpoint), Path(path).read_text("utf-8")[: int(length)]
    return lambda: round(model.score(text).tokens)


def score_on_torch(vocabulary: str, layers: str, width: str, length: str) -> Job:
    """In rows like rnnlm's, and spared the second pass that makes them equal one stream."""
    import torch

    from benchmarks.yardstick import layers_of

    size, rows = int(vocabulary), max(int(length) // 3072, 1)
    embedding, cells, output = layers_of("LSTM", size, int(layers), int(width), int(width))
    tokens = torch.randint(size, (int(length) // rows + 1, rows))

    @torch.inference_mode()
    def job() -> int:
        state = None
        for inputs, targets in zip(tokens[:-1].split(128), tokens[1:].split(128), strict=True):
            features, state = cells(embedding(inputs), state)
            torch.nn.functional.cross_entropy(output(features).flatten(0, 1), targets.flatten())
        return tokens[1:].numel()

    return job


def main() -> None:
    name, *arguments = sys.argv[1:]
    job, rates, began = globals()[name](*arguments), [], time.perf_counter()
    while len(rates) < 2 or time.perf_counter() - began < 1:
        start = time.perf_counter()
        rates.append(job() / (time.perf_counter() - start))
    print(max(rates))


if __name__ == "__main__":
    main()
