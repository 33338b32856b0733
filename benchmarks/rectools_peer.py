"""Measures a RecTools model on a JSON job from `peers.py`. It runs in the peers' environment, without jaxrec."""

import json
import logging
import sys
import time
import warnings
from typing import ClassVar

import numpy as np
import pandas as pd
import torch
from pytorch_lightning import Callback, Trainer
from rectools import models
from rectools.dataset import Dataset


class EpochTimer(Callback):
    durations_s: ClassVar = []  # a class attribute, because RecTools trains with a copy of its callbacks

    def on_train_epoch_start(self, *_):
        self.start_time = time.perf_counter()

    def on_train_epoch_end(self, trainer, module):
        if module.device.type == "cuda":
            torch.cuda.synchronize()
        EpochTimer.durations_s.append(time.perf_counter() - self.start_time)


def create_model_arguments(job):
    """Returns the job's settings under RecTools' names."""
    model_arguments = {
        "n_factors": job["dim"],
        "n_blocks": job["blocks"],
        "n_heads": job["heads"],
        "dropout_rate": job["dropout"],
        "session_max_len": job["max_len"],
        "batch_size": job["batch_size"],
        "loss": {"binary": "BCE", "softmax": "softmax"}[job["loss"]],
        "n_negatives": 1,
        "dataloader_num_workers": job["loader_worker_count"],
    }
    if job["mask_rate"] is not None:
        model_arguments["mask_prob"] = job["mask_rate"]
    return model_arguments


def main(job):
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_float32_matmul_precision("high" if job["device"] == "cuda" else "highest")  # TF32 on a GPU, as in JAX
    user_indices, item_indices = np.load(job["events_path"])
    timestamps = pd.to_datetime(np.arange(len(user_indices)), unit="s")  # these only preserve the event order
    events = pd.DataFrame({"user_id": user_indices, "item_id": item_indices, "weight": 1.0, "datetime": timestamps})
    dataset = Dataset.construct(events)

    trainer = Trainer(
        max_epochs=job["epoch_count"],
        accelerator=job["device"],
        devices=1,
        callbacks=[EpochTimer()],
        enable_progress_bar=False,
        enable_model_summary=False,
        enable_checkpointing=False,
        logger=False,
    )
    model_class = getattr(models, job["model_class"])
    model = model_class(**create_model_arguments(job), get_trainer_func=lambda: trainer).fit(dataset)
    timing = {"epoch_durations_s": EpochTimer.durations_s}
    if job["measures_top_10"]:
        start_time = time.perf_counter()
        model.recommend(np.unique(user_indices), dataset, k=10, filter_viewed=True, on_unsupported_targets="ignore")
        timing["top_10_s"] = time.perf_counter() - start_time
    print(json.dumps(timing))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
