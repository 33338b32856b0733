"""Saves a run's item features and their encoder to `features/` in its run directory, and loads them."""

import zipfile

import polars as pl

from jaxrec.common.errors import JaxrecError
from jaxrec.common.files import remove_tree
from jaxrec.data.feature_table import FeatureTable
from jaxrec.data.id_map import IdMap
from jaxrec.data.items.features import FeatureEncoder, ItemFeatures
from jaxrec.data.items.table import ItemTable
from jaxrec.storage.run_directory import RunDirectory

FEATURES_DIRECTORY = "features"
_METADATA_FILE = "features.json"  # written last


def save_feature_table(run_directory: RunDirectory, table: FeatureTable | None) -> None:
    """Replaces the run's features, unless it has a checkpoint that was trained with them."""
    directory = run_directory / FEATURES_DIRECTORY
    if run_directory.has_checkpoint():
        return
    if run_directory.has_file(FEATURES_DIRECTORY):
        remove_tree(directory.path)
    if table is None:
        return
    directory.write_table("ids.parquet", table.id_map.ids.to_frame("item"))
    for name, values in table.features._asdict().items():
        directory.write_array(f"{name}.npy", values)
    files = table.encoder.to_files() | table.attributes.to_files()
    for name, content in files.items():
        directory.write_bytes(name, content)
    metadata = {"fingerprint": table.fingerprint, "cold_offset": table.cold_offset, "weight": table.weight}
    directory.write_json(_METADATA_FILE, metadata | {"files": list(files)})


def save_cold_offset(run_directory: RunDirectory, cold_offset: float) -> None:
    """Replaces `FeatureTable.cold_offset` in the run's features."""
    directory = run_directory / FEATURES_DIRECTORY
    directory.write_json(_METADATA_FILE, directory.read_json(_METADATA_FILE) | {"cold_offset": cold_offset})


def load_feature_table(run_directory: RunDirectory) -> FeatureTable | None:
    """Returns the run's features, or None if it has none.

    Raises:
        JaxrecError: If a file is corrupt.
    """
    if not run_directory.has_file(FEATURES_DIRECTORY):
        return None
    directory = run_directory / FEATURES_DIRECTORY
    metadata = directory.read_json(_METADATA_FILE)
    try:
        files = {name: directory.read_bytes(name) for name in metadata["files"]}
        encoder, attributes = FeatureEncoder.from_files(files), ItemTable.from_files(files)
    except (KeyError, ValueError, EOFError, zipfile.BadZipFile, pl.exceptions.PolarsError) as error:
        raise JaxrecError(f"A file in {directory.path} is corrupt: {error!r}. Restore it from a copy.") from None
    return FeatureTable(
        id_map=IdMap(directory.read_table("ids.parquet")["item"]),
        features=ItemFeatures(*(directory.read_array(f"{name}.npy") for name in ItemFeatures._fields)),
        encoder=encoder,
        attributes=attributes,
        fingerprint=metadata["fingerprint"],
        cold_offset=metadata["cold_offset"],
        weight=metadata["weight"],
    )
