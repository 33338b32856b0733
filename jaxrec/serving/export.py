"""Exports a run as files that can be served with JAX alone, or with a vector index."""

import json
from pathlib import Path

import jax
import polars as pl

from jaxrec.common.errors import JaxrecError, translate_system_errors
from jaxrec.common.files import write_files_atomically
from jaxrec.common.logs import get_logger
from jaxrec.common.paths import parse_path
from jaxrec.serving.exported_scorer import ExportedScorer
from jaxrec.serving.recommender import Recommender
from jaxrec.storage.output_protection import validate_output_paths

logger = get_logger(__name__)

EXPORT_FILES = ("scorer.jaxexport", "item_vectors.parquet", "export.json")


@translate_system_errors()
def export(recommender: Recommender, output: str | Path) -> None:
    """Writes `item_vectors.parquet`, `scorer.jaxexport` and `export.json`.

    Row `i` of the table is item number `i + 1` in the scorer's input, and column `i` of its scores. Of equal scores,
    `recommend` ranks the earlier row first.

    Args:
        recommender: The result of `jaxrec.load`.
        output: The output directory. The three files are replaced together, and its other files are kept.

    Raises:
        JaxrecError: If `output` is a file, or writing there would replace a file of a run.
    """
    output = parse_path(output)
    if output.is_file():
        raise JaxrecError(f"{output} is a file. The output must be a directory.")
    paths = [output / name for name in EXPORT_FILES]
    validate_output_paths(paths, recommender.item_files, [recommender.run_directory])

    scorer = ExportedScorer(recommender.predictor, recommender.metadata["has_times"])
    serialized_scorer = scorer.serialize()
    item_ids = recommender.typed_item_ids.get_ids(pl.String()).gather(scorer.get_item_indices() - 1)
    table = pl.DataFrame({"item": item_ids, "vector": scorer.compute_item_vectors()})
    metadata = {
        "model": recommender.description,
        "max_len": recommender.predictor.model.sizes.max_len,
        "exclude_seen": recommender.metadata["exclude_seen"],
        "seconds_per_day": scorer.seconds_per_tick,
        "day_zero": scorer.tick_origin,
        "jax_version": jax.__version__,
    }
    if (event_types := recommender.catalog.event_types) is not None:
        metadata |= {"event_types": event_types.names, "target_event_types": event_types.target_names}
    with write_files_atomically(paths) as temporary_paths:
        scorer_path, vectors_path, metadata_path = temporary_paths.values()
        scorer_path.write_bytes(serialized_scorer)
        table.write_parquet(vectors_path)
        metadata_path.write_text(json.dumps(metadata, indent=1) + "\n", encoding="utf-8")
    logger.info(f"Exported {recommender.description}, to {output}.")
