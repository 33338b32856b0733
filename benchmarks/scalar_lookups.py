"""Counts the scalars that a training step gathers and scatters, when it is lowered for each platform.

It only lowers the step, so it needs no accelerator.
"""

import argparse
import math
from collections import Counter

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

import jaxrec
from benchmarks.measuring import print_header, print_row
from benchmarks.step_profile import trace_run_steps
from benchmarks.training_setup import create_training_setup
from jaxrec.workflows.datasets import load_run_dataset

MIN_VECTOR_SIZE = 16  # a shorter slice, such as a bias for each head, counts as scalars


def count_scalar_lookups(traced_function, platform):
    """Returns the number of scalars that are gathered and that are scattered, by `gather` and `scatter`.

    A loop's body counts once for each iteration, or once if the number of iterations is not a constant.
    """
    module = traced_function.lower(lowering_platforms=(platform,)).compiler_ir("stablehlo")
    functions = {operation.attributes["sym_name"].value: operation.operation for operation in module.body.operations}

    def count_in_operation(operation, repeat_count):
        if operation.name == "func.call":
            return count_in_operation(functions[operation.attributes["callee"].value], repeat_count)
        if operation.name in ("stablehlo.gather", "stablehlo.scatter"):
            return Counter({operation.name.removeprefix("stablehlo."): repeat_count * count_scalars(operation)})
        if operation.name == "stablehlo.while":
            repeat_count *= find_trip_count(operation)
        children = (child for region in operation.regions for block in region.blocks for child in block.operations)
        return sum((count_in_operation(child.operation, repeat_count) for child in children), Counter())

    return count_in_operation(functions["main"], 1)


def count_scalars(operation):
    """Returns the number of elements that a gather or scatter moves, or 0 if each index moves a vector."""
    if operation.name == "stablehlo.gather":
        shape = operation.results[0].type.shape
        slice_axes = stablehlo.GatherDimensionNumbers(operation.attributes["dimension_numbers"]).offset_dims
    else:
        shape = operation.operands[-1].type.shape
        dimension_numbers = stablehlo.ScatterDimensionNumbers(operation.attributes["scatter_dimension_numbers"])
        slice_axes = dimension_numbers.update_window_dims
    return math.prod(shape) if math.prod(shape[axis] for axis in slice_axes) < MIN_VECTOR_SIZE else 0


def find_trip_count(loop):
    """Returns the constant that a `while` operation's condition compares its counter with, or else 1."""
    for operation in loop.regions[0].blocks[0].operations:
        if operation.operation.name == "stablehlo.constant":
            return ir.DenseIntElementsAttr(operation.attributes["value"])[0]
    return 1


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    default_configs = [f"video:{recipe}" for recipe in ("temproxrec", "tisasrec", "hstu", "tempo", "sasrec")]
    parser.add_argument("configs", nargs="*", default=default_configs, help="such as steam or video:tempo")
    config_names = parser.parse_args().configs
    print_header("Config", "Platform", "Scalars gathered", "Scalars scattered")
    for config_name in config_names:
        config = jaxrec.get_config(config_name)
        traced_steps = trace_run_steps(create_training_setup(config, load_run_dataset(config)))
        for platform in "cpu", "cuda", "tpu":
            counts = count_scalar_lookups(traced_steps, platform)
            print_row(config_name, platform, f"{counts['gather']:,}", f"{counts['scatter']:,}")


if __name__ == "__main__":
    main()
