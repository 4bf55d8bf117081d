import dataclasses

import pytest

from rnnlm.cli import flags
from rnnlm.cli.chat import ChatOptions
from rnnlm.cli.eval import EvalOptions
from rnnlm.cli.export import ExportOptions
from rnnlm.cli.novelty import NoveltyOptions
from rnnlm.cli.plot import PlotOptions
from rnnlm.cli.sample import SampleOptions
from rnnlm.cli.serve import ServeOptions
from rnnlm.cli.sweep import SweepOptions
from rnnlm.corpus.preprocess import PreprocessOptions
from rnnlm.training.options import TrainOptions
from tests.support import ROOT

COMMANDS = {
    "preprocess": PreprocessOptions, "train": TrainOptions, "sample": SampleOptions,
    "eval": EvalOptions, "plot": PlotOptions, "sweep": SweepOptions, "chat": ChatOptions,
    "novelty": NoveltyOptions, "serve": ServeOptions, "export": ExportOptions,
}  # fmt: skip


def parse(command, *arguments):
    return flags.parse(command, COMMANDS[command], arguments)


@pytest.mark.parametrize("command", COMMANDS)
def test_every_flag_has_every_spelling_and_is_documented(command, capsys):
    manual = (ROOT / "docs/flags.md").read_text()
    with pytest.raises(SystemExit):
        parse(command, "-help")
    usage = capsys.readouterr().out
    for field in dataclasses.fields(COMMANDS[command]):
        dashed = field.name.replace("_", "-")
        assert f"`--{dashed}" in manual
        assert f"--{dashed}" in usage
        for name in (f"--{dashed}", f"-{dashed}", f"--{field.name}", f"-{field.name}"):
            assert (
                list(parse(command, name, "1")) == list(parse(command, f"{name}=1")) == [field.name]
            )


def test_torch_rnn_names():
    line = (
        "-model_type lstm -wordvec_size 64 -rnn_size 96 -max_epochs 3 -lr_decay_every 2 "
        "-lr_decay_factor 0.9 -init_from a.t7 -gpu -1"
    )
    assert parse("train", *line.split()) == {
        "layer_type": "LSTM", "embedding_dim": 64, "hidden_dim": 96, "num_epochs": 3,
        "lrdecay_every": 2, "lrdecay_factor": 0.9, "load_model": "a.t7", "device": "cpu",
    }  # fmt: skip
    assert parse("sample", "-gpu", "1", "-verbose", "0") == {"device": "cuda:1", "verbose": False}
    assert parse("preprocess", "--input_txt", "a") == parse("preprocess", "--input-file", "a")


@pytest.mark.parametrize("value", ["-length", "--a_b", "- item", "", "x=y", "-h", "--"])
def test_a_value_is_never_taken_for_a_flag(value):
    assert parse("sample", "-start_text", value) == {"start_text": value}


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("train -batchnorm 1", "-batchnorm is not a flag"),
        ("train -gpu_backend opencl", "--device"),
        ("train --hiden-dim 3", "did you mean --hidden-dim"),
        ("train --batch-size 0", "--batch-size must be above 0"),
        ("train --batch-size many", "'many' is not a whole number"),
        ("train --dropout 1", "--dropout"),
        ("train --learning-rate inf", "--learning-rate"),
        ("train --layer-type cnn", "GRIDGRU, GRU, LSTM, RNN"),
        ("train --double-seq-on 1;2", "--double-seq-on"),
        ("train --seed", "--seed"),
        ("train input.txt", "input.txt"),
        ("preprocess", "--input"),
        ("dance", "no command"),
    ],
)
def test_mistakes(cli, line, cause):
    assert cause in cli.refuses(*line.split())
