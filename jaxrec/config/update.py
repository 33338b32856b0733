"""The `update.*` fields, and the configs that an update derives from its run's."""

import math
from dataclasses import dataclass, replace

from jaxrec.common.errors import JaxrecError
from jaxrec.common.fields import FieldScope, define_field, override_fields
from jaxrec.config.schema import Config, Overrides
from jaxrec.data.dataset import DatasetMetadata
from jaxrec.data.options import DataConfig

# The `data.*` fields that the run's stored events determine.
_FIXED_FIELD_NAMES = (
    *("source", "split", "split_column", "validation_from", "test_from", "ties", "seed"),
    *("extra_columns", "event_types", "target_event_types"),
)
_INPUT_RANGE_FIELD_NAMES = ("data.since", "data.before")


@dataclass(frozen=True)
class UpdateConfig:
    """How an update trains. These fields are not part of a run's config, so each update may set them."""

    epochs: int = define_field(3, "The number of passes over the selected sequences.", ge=1)
    replay: float = define_field(
        1.0, "Sequences sampled from the rest of the log, for each one with a new event.", ge=0
    )
    learning_rate_scale: float = define_field(
        1.0, "The initial learning rate as a multiple of train.learning_rate. It decays linearly to zero.", gt=0
    )


@dataclass(frozen=True)
class _UpdateSection:
    """Gives the fields of an `UpdateConfig` their dotted names."""

    update: UpdateConfig


@dataclass(frozen=True)
class UpdateOverrides:
    """The overrides of an update, by what they apply to.

    Attributes:
        update: The training settings.
        paths: The new paths of the run's own data.
        input_range: `data.since` and `data.before`, which apply only to this input.
        settings: The fields for reading a log, and for dividing work among devices. The new run keeps them.
    """

    update: UpdateConfig
    paths: Overrides
    input_range: Overrides
    settings: Overrides

    @classmethod
    def parse(cls, overrides: Overrides, config: Config) -> "UpdateOverrides":
        """Classifies `overrides`. Raises a JaxrecError for a field that is unknown or defines the trained model."""
        update_values = {name: value for name, value in overrides.items() if name.startswith("update.")}
        others = {name: value for name, value in overrides.items() if name not in update_values}
        fields, paths, input_range, settings = config.override(others).get_fields(), {}, {}, {}
        for name, value in others.items():
            field = fields[name]
            is_data_field = name.startswith("data.") and field.scope is FieldScope.DATA
            is_reading_field = is_data_field and name.removeprefix("data.") not in _FIXED_FIELD_NAMES
            if not (is_reading_field or field.scope is FieldScope.EXECUTION):
                raise JaxrecError(
                    f"{name} is part of the trained run. update takes update.* fields, and the data.* fields that "
                    "control reading."
                )
            if field.is_path:
                paths[name] = value
            elif name in _INPUT_RANGE_FIELD_NAMES:
                input_range[name] = value
            else:
                settings[name] = value
        update = override_fields(_UpdateSection(UpdateConfig()), update_values).update
        return cls(update, paths, input_range, settings)


def create_input_config(config: Config, metadata: DatasetMetadata, input_range: Overrides) -> DataConfig:
    """Returns the options for reading an update's input, in which a split column is ignored."""
    data = replace(
        config.override(input_range).data, split="auto", split_column="", validation_path=None, test_path=None
    )
    if not metadata.is_given_split:
        return data
    return replace(  # as training resolved them
        data,
        duplicates="keep" if data.duplicates == "auto" else data.duplicates,
        time_outliers="keep" if data.time_outliers == "auto" else data.time_outliers,
    )


def create_training_config(config: Config, update: UpdateConfig) -> Config:
    """Returns the config that trains on a result of `select_update_sequences`."""
    # A masked model has a label at only a fraction of the positions in each pass.
    epoch_count = math.ceil(update.epochs / config.loss.mask_rate) if config.model.masked else update.epochs
    return config.override(
        {
            "train.epochs": epoch_count,
            "train.learning_rate": update.learning_rate_scale * config.train.learning_rate,
            "train.schedule": "linear",
            "train.warmup_steps": 0,
            "train.averaging": 0.0,
            "train.windows": "newest",
        }
    )
