"""Trains a config on every visible device, and prints how its arrays are laid out. test_sharded_training.py runs it."""

import json
import re
import sys

import jax
from builders import create_random_dataset
from training_builders import create_training_setup

import jaxrec
from jaxrec.workflows.train import open_run


class LayoutRecorder(jaxrec.Callback):
    def __init__(self):
        self.shard_fractions = {}

    def on_epoch_end(self, context):
        for path, leaf in jax.tree.leaves_with_path(context.state):
            self.shard_fractions[jax.tree_util.keystr(path)] = leaf.addressable_shards[0].data.size / leaf.size


def count_whole_tables(config):
    """Returns the number of float arrays with a row for every item in one device's part of the compiled step."""
    setup = create_training_setup(config, create_random_dataset(users=200, items=5000))
    traced = setup.compiled_step.trace_steps(setup.create_initial_state(), setup.step_inputs)
    sharding = setup.train_step.item_sharding
    row_counts = f"{sharding.item_count + 1}|{sharding.padded_row_count}"
    return len(re.findall(rf"f32\[(?:1,)?(?:{row_counts}),{config.model.dim}\]", traced.lower().compile().as_text()))


if __name__ == "__main__":
    config, recorder = jaxrec.get_config(sys.argv[1], json.loads(sys.argv[2])), LayoutRecorder()
    with open_run(config, sys.argv[3]) as run:
        run.fit([recorder])
    jaxrec.train(config, sys.argv[3])
    print(json.dumps({"shard_fractions": recorder.shard_fractions, "whole_table_count": count_whole_tables(config)}))
