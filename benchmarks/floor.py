"""A lower bound on run time: the required matrix FLOPs, divided by the machine's peak matrix multiplication rate.

Padding, masked attention entries, elementwise operations and the optimizer are not counted, so it is unattainable.
"""

import jax
import jax.numpy as jnp

from benchmarks.measuring import measure_median_seconds
from jaxrec.config.training_components import build_task


def measure_peak_flops_per_second():
    """Returns the highest rate of square matrix multiplication among two sizes."""
    matmul, rates = jax.jit(jnp.matmul), []
    for size in 1024, 2048:
        matrix = jnp.ones((size, size))
        duration_s = measure_median_seconds(lambda x=matrix: matmul(x, x).block_until_ready(), repeat_count=7)
        rates.append(2 * size**3 / duration_s)
    return max(rates)


def count_encoder_flops(model, lengths):
    """Returns the FLOPs of one forward pass of SASRec or TemProxRec over sequences of `lengths`."""
    # projection_count is the number of dim x dim matrices in a block.
    if model.masked:
        projection_count = 13 if model.needs_times else 12
        attention_pair_count = (lengths**2).sum()
    else:
        projection_count = 6 if model.pre_norm else 5
        attention_pair_count = (lengths * (lengths + 1) // 2).sum()
    return model.blocks * (2 * projection_count * model.dim**2 * lengths.sum() + 4 * model.dim * attention_pair_count)


def count_epoch_flops(config, dataset):
    """Returns the FLOPs of one training epoch."""
    model, task = config.model, build_task(config)
    inputs, _ = task.select_inputs(dataset.train)
    lengths = inputs.truncate_to_last(config.data.max_len).lengths
    label_count = lengths.sum() * (config.loss.mask_rate if model.masked else 1)
    candidate_count = {"softmax": dataset.item_count, "binary": 2}.get(config.loss.kind, config.loss.negatives + 1)
    forward_flops = count_encoder_flops(model, lengths) + 2 * label_count * candidate_count * model.dim
    if config.contrastive.weight:
        forward_flops += count_encoder_flops(model, lengths) + 2 * config.train.batch_size * lengths.sum() * model.dim
    return 3 * forward_flops  # the backward pass costs twice the forward pass


def count_ranking_flops(config, dataset):
    """Returns the FLOPs of encoding every user's test history and scoring the full catalog."""
    lengths = dataset.get_sequences_through_split("validation").truncate_to_last(config.data.max_len).lengths
    return count_encoder_flops(config.model, lengths) + 2 * len(lengths) * dataset.item_count * config.model.dim
