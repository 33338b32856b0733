"""Runs `rectools_peer.py` and `torch_peer.py`, in their own environment, on the data and model size of a config."""

import json
import subprocess
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from benchmarks.measuring import compute_warm_median

PEER_ENVIRONMENT = Path(".venv-rectools")


@dataclass(frozen=True)
class PeerOptions:
    """The settings of a peer that a jaxrec config does not determine.

    Attributes:
        device: `cpu` or `cuda`.
        epoch_count: The number of epochs to train.
        model_class: RecTools only: the name of a class in `rectools.models`.
        loader_worker_count: RecTools only: the number of data loader processes.
        measures_top_10: RecTools only: whether to time a top-10 recommendation for every user.
    """

    device: str = "cpu"
    epoch_count: int = 1
    model_class: str = "SASRecModel"
    loader_worker_count: int = 0
    measures_top_10: bool = False


@dataclass(frozen=True)
class PeerTiming:
    """A peer's output. Only the PyTorch baseline reports `losses`, which are the mean of each epoch."""

    epoch_durations_s: list[float]
    losses: list[float] | None = None
    top_10_s: float | None = None

    @property
    def epoch_s(self):
        return compute_warm_median(self.epoch_durations_s)


def add_peer_python_flag(parser):
    """Adds `--peer-python`, whose value is the argument of `prepare_peer_python`."""
    parser.add_argument("--peer-python", help=f"an interpreter with RecTools (default: created in {PEER_ENVIRONMENT})")


def prepare_peer_python(requested_python):
    """Returns `requested_python` or, if that is None, the interpreter of `PEER_ENVIRONMENT`, which is created once."""
    if requested_python:
        return Path(requested_python)
    python = PEER_ENVIRONMENT / "bin" / "python"
    if not (PEER_ENVIRONMENT / "ready").exists():
        subprocess.run(["uv", "venv", "--clear", "--seed", "--python", "3.11", PEER_ENVIRONMENT], check=True)
        subprocess.run([python, "-m", "pip", "install", "-q", "torch==2.13.0", "rectools[torch]==0.19.*"], check=True)
        (PEER_ENVIRONMENT / "ready").touch()
    return python


def write_peer_job(config, dataset, temporary_directory):
    """Writes `dataset`'s training events to a file, and returns its path with the settings of `config`."""
    user_indices, event_indices = dataset.train.get_flat_indices()
    item_indices = dataset.train.item_indices[event_indices]
    events_path = temporary_directory / "events.npy"
    np.save(events_path, [user_indices, item_indices])
    return {
        "events_path": str(events_path),
        "item_count": int(item_indices.max()),
        "dim": config.model.dim,
        "blocks": config.model.blocks,
        "heads": config.model.heads,
        "dropout": config.model.dropout,
        "pre_norm": getattr(config.model, "pre_norm", None),
        "max_len": config.data.max_len,
        "batch_size": config.train.batch_size,
        "loss": config.loss.kind,
        "mask_rate": config.loss.mask_rate if config.model.masked else None,
    }


def run_peer(python, peer_name, job, options, timeout_s=None):
    """Runs the peer `rectools` or `torch` on a job from `write_peer_job`, and returns its `PeerTiming`."""
    command = [python, Path(__file__).with_name(f"{peer_name}_peer.py"), json.dumps(job | asdict(options))]
    process = subprocess.run(command, stdout=subprocess.PIPE, check=True, timeout=timeout_s)
    return PeerTiming(**json.loads(process.stdout.splitlines()[-1]))
