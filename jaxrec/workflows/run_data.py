"""Loads the dataset of an existing run without its model, and so without importing JAX."""

from collections.abc import Sequence

from jaxrec.common.components import Component
from jaxrec.common.errors import JaxrecError
from jaxrec.common.fields import FieldScope
from jaxrec.config.schema import Config, Overrides, create_default_config
from jaxrec.data.dataset import Dataset
from jaxrec.data.splitters import Splitter
from jaxrec.storage.run_directory import SCORED_KEY, RunDirectory
from jaxrec.workflows.datasets import load_run_dataset


def find_trained_run(run_directory: RunDirectory) -> RunDirectory:
    """Returns `run_directory`, or the run that it belongs to if it is in a run's `evaluations/`.

    Raises:
        JaxrecError: If the directory holds scored lists or an update, or the run has no `data.json`.
    """
    run_directory.require_held_out_events()
    if scored := run_directory.read_json("config.json").get(SCORED_KEY):
        raise JaxrecError(
            f"{run_directory.path} holds scored lists, not a trained run. They were scored on {scored['workdir']}."
        )
    parent = run_directory.path.resolve().parent
    if not run_directory.has_file("data.json") and parent.name == "evaluations":
        run_directory = RunDirectory.open(parent.parent)
    run_directory.read_completed_run_file("data.json")
    return run_directory


def validate_path_overrides(overrides: Overrides) -> None:
    """Raises a JaxrecError unless every name in `overrides` is the path of a data file."""
    fields = create_default_config().get_fields()
    path_names = [name for name, field in fields.items() if field.is_path and field.scope == FieldScope.DATA]
    for name in overrides:
        if name not in path_names:
            raise JaxrecError(
                f"{name} can't be changed: the run determines the split. "
                f"For data that has moved, set {' or '.join(path_names)}."
            )


def load_data_config(run_directory: RunDirectory, overrides: Overrides, components: Sequence[Component]) -> Config:
    """Returns a config with no model, and with the run's `data.*` and `eval.*` fields and data components.

    Raises:
        JaxrecError: If the run has a component that defines its data, and `components` lacks it.
    """
    data_components = [
        component
        for component in run_directory.select_components(components, [Splitter.kind])
        if isinstance(component, Splitter)
    ]
    config, saved_config = create_default_config().with_components(*data_components), run_directory.read_config()
    fields = config.get_fields()
    settings = {name: value for name, value in saved_config["settings"].items() if name in fields}
    return config.override(settings).override(overrides)


def load_trained_dataset(run_directory: RunDirectory, overrides: Overrides, components: Sequence[Component]) -> Dataset:
    """Returns the dataset that a run was trained on.

    Raises:
        JaxrecError: If the data or a data component is unavailable, or the data has another fingerprint.
    """
    dataset = load_run_dataset(load_data_config(run_directory, overrides, components), run_directory)
    run_directory.require_data_fingerprint(dataset.fingerprint)
    return dataset
