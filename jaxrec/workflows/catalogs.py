"""Builds the item catalog of a run, with the features of its item table, or loads it if the run resumes."""

from dataclasses import replace
from typing import Any

from jaxrec.common.errors import JaxrecError
from jaxrec.common.logs import get_logger
from jaxrec.config.models import build_catalog, build_model
from jaxrec.config.schema import Config
from jaxrec.data.catalog import ItemCatalog
from jaxrec.data.dataset import Dataset
from jaxrec.data.feature_relevance import IRRELEVANT_FEATURE_WEIGHT, has_relevant_features
from jaxrec.data.feature_table import FeatureTable
from jaxrec.data.items.loading import load_item_table
from jaxrec.data.items.table import ItemTable
from jaxrec.evaluation.cold_offset import fit_cold_offset
from jaxrec.evaluation.examples import EvaluationExamples
from jaxrec.inference.predictor import Predictor
from jaxrec.models.base import Model, Params
from jaxrec.parallel.processes import is_primary_process
from jaxrec.storage.catalog_files import load_catalog
from jaxrec.storage.feature_files import save_cold_offset
from jaxrec.storage.run_directory import RunDirectory

logger = get_logger(__name__)


def load_or_build_catalog(
    run_directory: RunDirectory, config: Config, dataset: Dataset, items: Any = None
) -> ItemCatalog:
    """Returns the catalog of the training split. A run that has a checkpoint keeps the one that it was trained with.

    Args:
        run_directory: The run, which need not exist yet.
        config: The validated config.
        dataset: The run's dataset.
        items: A frame to read instead of `data.items_path`.

    Raises:
        JaxrecError: If the item table is invalid, hardly matches the log, or is not the one that the run started with.
    """
    item_table = _load_model_item_table(config, items)
    if run_directory.has_checkpoint():
        catalog = load_catalog(run_directory)
        _require_same_features(run_directory, catalog.feature_table, item_table)
        return catalog.with_cold_offset(0.0)  # as in the validation of the earlier epochs
    catalog = build_catalog(config, dataset)
    if item_table is None:
        return catalog
    for note in *item_table.notes, *item_table.check_log_ids(dataset.item_ids):
        _log_note(note)
    feature_table = FeatureTable.fit(item_table, config.data, dataset.item_ids)
    weight = _resolve_feature_weight(config.model, replace(catalog, feature_table=feature_table), dataset)
    return replace(catalog, feature_table=replace(feature_table, weight=weight))


def load_or_build_refit_catalog(run_directory: RunDirectory, config: Config, dataset: Dataset) -> ItemCatalog:
    """Returns the catalog of a result of `Dataset.merge_splits`, with the features of the tested model."""
    if (run_directory / "refit").has_checkpoint():
        return load_catalog(run_directory / "refit")
    tested = load_catalog(run_directory)
    return replace(
        build_catalog(config, dataset),
        feature_table=tested.feature_table,
        has_baskets=tested.has_baskets,
        has_repurchases=tested.has_repurchases,
    )


def calibrate_cold_items(
    run_directory: RunDirectory, config: Config, catalog: ItemCatalog, params: Params, validation: EvaluationExamples
) -> ItemCatalog:
    """Fits and stores the score offset of cold items, and returns `catalog` with it. Every process must call it.

    Args:
        run_directory: The run.
        config: The run's config.
        catalog: A result of `ItemCatalog.add_cold_items`.
        params: The selected checkpoint.
        validation: The validation targets, with the indices of `catalog`.
    """
    if catalog.feature_table is None or not config.model.learns or catalog.event_counts[1:].all():
        return catalog
    model = build_model(config, catalog)

    def create_predictor(offset: float) -> Predictor:
        return Predictor(model, params, catalog.with_cold_offset(offset), max_shard_count=config.train.item_shards)

    cold_offset = fit_cold_offset(create_predictor, validation)
    if is_primary_process():
        save_cold_offset(run_directory, cold_offset)
    return catalog.with_cold_offset(cold_offset)


def _load_model_item_table(config: Config, items: Any) -> ItemTable | None:
    if config.model.reads_item_features:
        return load_item_table(config.data, items)
    if items is not None or config.data.items_path or config.data.item_embeddings_path:
        _log_note(f"{config.recipe} reads no item features, so the item table is not used.")
    return None


def _resolve_feature_weight(model: Model, catalog: ItemCatalog, dataset: Dataset) -> float:
    if model.feature_weight is not None:
        return model.feature_weight
    if not model.learns or has_relevant_features(catalog, dataset.train):
        return 1.0
    _log_note(
        "In the training events, an item's features tell nothing about those of the next item, so they get a weight of "
        f"{IRRELEVANT_FEATURE_WEIGHT} (model.feature_weight). Check that the item table's ids are those of the log."
    )
    return IRRELEVANT_FEATURE_WEIGHT


def _require_same_features(
    run_directory: RunDirectory, saved_table: FeatureTable | None, item_table: ItemTable | None
) -> None:
    saved, given = (None if table is None else table.fingerprint for table in (saved_table, item_table))
    if saved != given:
        raise JaxrecError(
            f"{run_directory.path} holds a run with other item features: their fingerprint was {saved or 'absent'} and "
            f"is now {given or 'absent'}. Give the original data.items_path, data.item_embeddings_path or items=, or "
            "choose another --workdir. `recommend --items` adds items to a trained run."
        )


def _log_note(note: str) -> None:
    if is_primary_process():
        logger.info(note)
