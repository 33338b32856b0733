"""Compares ranking on a sharded catalog with ranking on a whole one. `test_device_ranking.py` runs it on many devices.

Usage: python sharded_ranking.py SHARD_COUNT. With JAX_NUM_PROCESSES set, it is one of that many processes.
"""

import os
import re
import sys
from dataclasses import replace

import jax
import numpy as np
from builders import create_random_dataset, create_random_params, create_tiny_config, shuffle_catalog

from jaxrec.config.models import build_catalog, build_model
from jaxrec.evaluation.example_blocks import BlockCache
from jaxrec.evaluation.examples import EvaluationExamples
from jaxrec.evaluation.options import EvalConfig
from jaxrec.evaluation.ranking import rank_blocks
from jaxrec.inference import predictor as predictor_module
from jaxrec.inference.predictor import Predictor
from jaxrec.parallel.chunks import ChunkSizes
from jaxrec.parallel.compilation_cache import enable_compilation_cache
from jaxrec.parallel.processes import initialize_distributed


def create_predictors(dataset, recipe, shard_count):
    """Returns an unsharded and a sharded predictor. The scores of a counting model have many ties."""
    config = create_tiny_config(recipe)
    catalog = build_catalog(config, dataset)
    model = build_model(config, catalog)
    params = create_random_params(model) if model.learns else model.count(dataset.train)
    return [Predictor(model, params, catalog, max_shard_count=count) for count in (1, shard_count)]


def rank_examples(predictor, examples):
    cache = BlockCache(examples)
    list(cache.iterate_blocks(predictor))
    with jax.transfer_guard_host_to_device("disallow_explicit"):
        return rank_blocks(predictor, examples, cache.iterate_blocks(predictor), k=30)


def find_restricted_lists(predictor, examples):
    histories = predictor.filter_unknown_items(examples.histories)
    allowed = replace(histories, end_offsets=np.minimum(histories.end_offsets + 60, len(histories.item_indices)))
    blocked = replace(allowed, start_offsets=allowed.end_offsets - 5)
    users = predictor.prepare_users(histories, examples.request_times, histories, allowed, blocked)
    items = predictor.restrict_items(predictor.item_chunks, np.arange(predictor.catalog.item_count + 1) % 3 > 0)
    _, item_indices = predictor.find_top_k(predictor.encode_users(users), 40, items)
    assert 0.1 < np.mean(item_indices > 0) < 0.9
    return item_indices


def assert_no_device_holds_a_whole_table(predictor, examples):
    """Reads the shape of every array in the partitioned programs that take the parameters."""
    row_count, dim = predictor.catalog.item_count + 1, predictor.model.dim
    users = next(BlockCache(examples).iterate_blocks(predictor)).users
    variables = predictor.sharded_params, predictor.device_buffers
    item_inputs = predictor._device_popularity, predictor._item_layout.device_item_indices
    for lowered in (
        predictor._encode_call.lower(variables, users.history_calls[0]),
        predictor_module._compute_shards.lower(predictor.model, predictor.sharding, variables, *item_inputs),
    ):
        shapes = re.findall(r"f32\[(?:1,)*(\d+),(\d+)\]", lowered.compile().as_text())
        table_row_counts = {int(rows) for rows, columns in shapes if dim <= int(columns) <= dim + 2}
        assert predictor.sharding.padded_row_count // predictor.sharding.shard_count in table_row_counts
        assert max(table_row_counts) < row_count, table_row_counts
    shard_row_count = predictor.item_chunks.score_function.vectors.addressable_data(0).shape[1]
    assert shard_row_count <= row_count / predictor.sharding.shard_count + 32


def main(shard_count):
    if "JAX_NUM_PROCESSES" in os.environ:
        initialize_distributed()
    enable_compilation_cache()
    predictor_module.get_chunk_sizes = lambda: ChunkSizes(token_count=48, score_count=1, user_count=16, item_count=32)
    dataset = shuffle_catalog(create_random_dataset(users=90, items=300))
    examples = EvaluationExamples(dataset, "test", EvalConfig(exclude_seen=True, popular=True, negatives=20))
    for recipe in "markov", "tempo":
        whole, sharded = create_predictors(dataset, recipe, shard_count)
        assert sharded.sharding.shard_count == shard_count
        np.testing.assert_equal(rank_examples(sharded, examples), rank_examples(whole, examples))
        np.testing.assert_allclose(sharded.compute_item_vectors(), whole.compute_item_vectors(), rtol=1e-6)
        np.testing.assert_equal(jax.device_get(sharded.params), jax.device_get(whole.params))
        if whole.model.learns:
            assert_no_device_holds_a_whole_table(sharded, examples)
        else:
            np.testing.assert_equal(find_restricted_lists(sharded, examples), find_restricted_lists(whole, examples))


if __name__ == "__main__":
    main(int(sys.argv[1]))
