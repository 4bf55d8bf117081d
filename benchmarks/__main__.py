"""Prints a table of rnnlm's speeds as ratios to peers. Run it on an idle machine."""

import argparse
import contextlib
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import measure
from benchmarks.cases import ONE_STEP, Case, cases
from benchmarks.measure import ROOT, Figure
from rnnlm.corpus import sources


def describe(figure: Figure, unit: str) -> str:
    value = f"{figure.value:.3g}" if figure.value < 100 else f"{figure.value:,.0f}"
    return f"{value} {unit}, {figure.megabytes:,.0f} MB"


def row(case: Case, rounds: int) -> list[str]:
    ours, *peer = measure.in_turns([case.ours, *filter(None, [case.theirs])], rounds)
    cells = [case.work, describe(ours, case.unit), case.peer, "", ""]
    if peer:
        cells[3:] = describe(peer[0], case.unit), f"{ours.value / peer[0].value:.2f}"
    limit = case.limit and max(case.limit() for _ in range(2))
    return [*cells, f"{ours.value / limit:.0%}" if limit else ""]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--input", type=Path, help="the corpus, in UTF-8 (python-docs)")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", default="", help="a regular expression for the work to time")
    options = parser.parse_args()
    source = sources.Source.of_file(options.input) if options.input else None
    corpus = b"".join((source or sources.BUILT_IN["python-docs"]()).blocks())

    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        Path("corpus.txt").write_bytes(corpus)
        measure.seconds([ROOT / "preprocess.py", "--input", "corpus.txt"])
        measure.seconds([*ONE_STEP, "--checkpoint-name", "timed/run"])
        print(f"Peak arithmetic: {measure.machine('peak_flops') / 1e9:.0f} GFLOP/s\n", flush=True)
        print("| Work | rnnlm | Peer | Its figure | Ratio | Of the limit |\n" + "| --- " * 6 + "|")
        for case in cases():
            if re.search(options.only, case.work):
                print("|", " | ".join(row(case, options.rounds)), "|", flush=True)
        if re.search(options.only, "cliffs"):
            subprocess.run([sys.executable, "-m", "benchmarks.cliffs"], cwd=ROOT, check=True)


if __name__ == "__main__":
    main()
