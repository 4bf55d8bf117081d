"""A run: how it starts, is saved, and resumes."""

import contextlib
import dataclasses
import json
import logging
import os
import secrets
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from rnnlm.checkpoint import Checkpoint, Layer, bundle
from rnnlm.corpus.dataset import Dataset, open_dataset
from rnnlm.errors import UserError
from rnnlm.limits import MIN_TRAIN_TOKENS
from rnnlm.nn.placement import assign_devices, check_layer_number
from rnnlm.options import flag_name
from rnnlm.training import board, preset
from rnnlm.training.architecture import load_model, starting_layers
from rnnlm.training.batches import Epoch
from rnnlm.training.history import Position, Stats
from rnnlm.training.learner import Learner
from rnnlm.training.memory import check_fits
from rnnlm.training.options import CHANGEABLE, TrainOptions
from rnnlm.training.run_files import RunFiles
from rnnlm.training.team import ALONE, Team

log = logging.getLogger(__name__)

_PATH_OPTIONS = ("input_h5", "input_json")
_LOCAL_OPTIONS = (*_PATH_OPTIONS, "device", "threads")


@dataclass
class Run:
    options: TrainOptions
    dataset: Dataset
    files: RunFiles
    learner: Learner
    position: Position
    stats: Stats
    team: Team

    def save(self) -> None:
        """Save all that resuming needs. Just after an epoch, write its checkpoint too.

        The resume state goes first and is one file, so a resumed run can write the rest again.
        """
        self.learner.rest()
        checkpoint, learner_arrays = self.checkpoint(), self.learner.export()
        tensors = (tensor for layer in checkpoint.layers for tensor in layer.tensors.values())
        if not all(np.isfinite(tensor).all() for tensor in tensors):
            raise diverged("the weights are no longer finite")
        if not self.team.leads:
            return
        facts = {
            "options": dataclasses.asdict(self.options),
            "folder": os.getcwd(),
            "dataset": self.dataset.digest,
            "position": vars(self.position),
        }
        stats = self.stats.to_arrays()
        bundle.write(
            self.files.resume_path, bundle.Bundle(checkpoint, facts, learner_arrays | stats)
        )
        self.publish(checkpoint)

    def publish(self, checkpoint: Checkpoint) -> None:
        if self.team.leads and self.position.epoch and not self.position.step:
            epoch = self.position.epoch - 1
            self.files.publish(epoch, checkpoint, self.stats, self.options.keep_last)

    def checkpoint(self) -> Checkpoint:
        options = dataclasses.asdict(self.options)
        # Checkpoints get shared, so they hold file names without the folders.
        for name in (*_PATH_OPTIONS, "load_model", "checkpoint_name", "tensorboard"):
            options[name] = options[name] and os.path.basename(options[name])
        notes = {"options": options, "updates": self.position.updates}
        return Checkpoint(self.learner.model.export(), self.dataset.vocabulary, notes)


def diverged(cause: str) -> UserError:
    return UserError(
        f"training diverged: {cause}; start again with a lower --learning-rate (or --muon-rate)"
    )


@contextlib.contextmanager
def open_run(
    flags: Mapping[str, Any], should_stop: Callable[[], bool] = lambda: False, team: Team = ALONE
) -> Iterator[Run]:
    """`flags` holds only what the user gave. Everything is checked before any file changes."""
    options = TrainOptions(**flags)
    files = RunFiles(options.checkpoint_name)
    if options.tensorboard and team.leads:
        board.check(options.tensorboard)
    if options.resume and team.leads and not files.resume_path.is_file():
        raise UserError(
            f"there is no run to resume: {files.resume_path} is missing; set --checkpoint-name "
            "to what comes before _best, or drop --resume"
        )
    with contextlib.ExitStack() as stack:
        if team.leads:
            stack.enter_context(files.locked())
        saved = _leaders_bundle(files.resume_path, team) if options.resume else None
        if saved:
            options = _resumed_options(saved, flags)
        elif options.seed is None:
            options = dataclasses.replace(options, seed=secrets.randbits(31))
        if options.threads:
            torch.set_num_threads(options.threads)
        dataset = stack.enter_context(
            open_dataset(options.input_h5, options.input_json, options.use_masks)
        )
        _check_dataset(dataset, options, saved)
        if team.most(team.leaders(dataset.digest.encode()) != dataset.digest.encode()):
            raise UserError(f"{options.input_h5} differs between the machines; copy one to all")
        if saved:
            yield _resume(saved, options, dataset, files, team)
            return
        run = _start(options, flags, dataset, files, team)
        if team.most(should_stop()):  # most likely, the user has noticed that they forgot --resume
            raise KeyboardInterrupt
        if team.leads:
            files.set_aside_earlier_run()
        run.save()
        yield run


def _leaders_bundle(path: Path, team: Team) -> bundle.Bundle:
    """Other machines need not share the leader's disk."""
    if team.leads:
        saved = bundle.read(path)
        team.leaders(path.read_bytes() if team.size > 1 else b"")
        return saved
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, path.name)
        copy.write_bytes(team.leaders(b""))
        return bundle.read(copy)


def _leaders_options(options: TrainOptions, team: Team) -> TrainOptions:
    """With the leader's seed and preset, but this machine's paths and devices."""
    leaders = json.loads(team.leaders(json.dumps(dataclasses.asdict(options)).encode()))
    return TrainOptions(**leaders | {name: getattr(options, name) for name in _LOCAL_OPTIONS})


def _start(
    options: TrainOptions, flags: Mapping[str, Any], dataset: Dataset, files: RunFiles, team: Team
) -> Run:
    loaded, inherited = load_model(options, flags)
    options = dataclasses.replace(options, **inherited)
    if options.preset:
        options = preset.apply(options, {*flags, *inherited}, dataset, team.size)
    options = _leaders_options(options, team)
    learner = _learner(starting_layers(options, loaded, dataset.vocabulary), options, dataset, team)
    return Run(options, dataset, files, learner, Position(), Stats(), team)


def _resume(
    saved: bundle.Bundle, options: TrainOptions, dataset: Dataset, files: RunFiles, team: Team
) -> Run:
    options = _leaders_options(options, team)
    learner = _learner(saved.checkpoint.layers, options, dataset, team)
    learner.restore(saved.arrays)
    position, stats = Position(**saved.facts["position"]), Stats.from_arrays(saved.arrays)
    run = Run(options, dataset, files, learner, position, stats, team)
    log.info("Resuming at epoch %d, step %d", run.position.epoch, run.position.step)
    run.publish(run.checkpoint())
    return run


def _learner(
    layers: Sequence[Layer], options: TrainOptions, dataset: Dataset, team: Team
) -> Learner:
    devices = assign_devices(len(layers), options.device, options.layerdevices)
    is_numbered = ":" in (options.device or "") and devices[0].type == "cuda"
    if team.size > 1 and (options.layerdevices or is_numbered):
        raise UserError(
            "under torchrun each rank has one device; give --device cpu or --device cuda"
        )
    for number in options.swapoutlayers:
        check_layer_number(number, len(layers), "--swapoutlayers")
    epochs = (Epoch(dataset.splits["train"], options, n) for n in (0, options.num_epochs - 1))
    largest = max(epochs, key=lambda epoch: (epoch.length * epoch.rows_at_once, epoch.length))
    rows = -(-largest.rows_at_once // team.size)
    check_fits(layers, devices, largest.length, rows, options.swapoutlayers)
    torch.manual_seed(options.seed)
    return Learner(layers, devices, options, team)


def _resumed_options(saved: bundle.Bundle, flags: Mapping[str, Any]) -> TrainOptions:
    stored = dict(saved.facts["options"])
    # The dataset is where it was or, if the whole project has moved, in the same place from here.
    for name in _PATH_OPTIONS:
        if stored[name] and saved.facts["folder"] != os.getcwd():
            original = os.path.join(saved.facts["folder"], stored[name])
            stored[name] = original if os.path.exists(original) else stored[name]
    if "input_h5" in flags and flags["input_h5"] != saved.facts["options"]["input_h5"]:
        stored["input_json"] = None
    if "device" in flags:
        stored["layerdevices"] = ()
    # The run is wherever it was found, even if that is the default name.
    stored["checkpoint_name"] = TrainOptions(**flags).checkpoint_name

    before, after = TrainOptions(**stored), TrainOptions(**stored | dict(flags))
    for name in sorted(flags.keys() - CHANGEABLE):
        if getattr(before, name) != getattr(after, name):
            raise UserError(
                f"{flag_name(name)} is {getattr(before, name)} in the saved run and cannot change "
                "with --resume; drop it, or start a new run with --load-model"
            )
    position = Position(**saved.facts["position"])
    if after.num_epochs < position.epoch + bool(position.step):
        raise UserError(f"--num-epochs is too low: the run has reached epoch {position.epoch}")
    return after


def _check_dataset(dataset: Dataset, options: TrainOptions, saved: bundle.Bundle | None) -> None:
    if saved and saved.facts["dataset"] != dataset.digest:
        raise UserError(
            f"the dataset {options.input_h5} has changed since the run began; point --input-h5 at "
            "the original, or start a new run with --load-model"
        )
    if len(dataset.splits["train"]) < MIN_TRAIN_TOKENS:
        raise UserError(f"{options.input_h5} has fewer than {MIN_TRAIN_TOKENS} tokens to train on")
    if options.patience and len(dataset.splits["val"]) < 2:
        raise UserError("--patience needs a validation split; preprocess with --val-frac above 0")
    if options.use_masks and not any(
        block.mask is not None and block.mask.any() for block in dataset.splits["train"].blocks()
    ):
        raise UserError("the masks hide all the training text; change --mask-regex")
