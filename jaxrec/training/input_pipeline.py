"""An epoch's packed batches, as a pure function of the seed and the epoch."""

import functools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

import jax
import numpy as np

from jaxrec.common.errors import JaxrecError
from jaxrec.data.baskets import shuffle_baskets
from jaxrec.data.item_summary import EventWeighting, summarize_prefixes
from jaxrec.data.packing import Packer
from jaxrec.data.sequences import EventSequences, SeenItems
from jaxrec.data.time_encoding import TimeEncoder
from jaxrec.objectives.augmentations import Augmentation, apply_augmentation
from jaxrec.objectives.batch import TrainingBatch
from jaxrec.objectives.samplers import NegativeSampler, SamplingContext, draw_negatives
from jaxrec.objectives.tasks import NO_LABEL, Task
from jaxrec.training.epoch_plan import EpochPlan
from jaxrec.training.label_weights import LabelWeighting, normalize_weights
from jaxrec.training.windows import InputWindows


@dataclass(frozen=True)
class BatchingOptions:
    """How sequences become steps."""

    max_length: int
    batch_size: int  # the mean number of sequences in a step
    max_sequences_per_row: int | None
    uses_all_windows: bool
    seed: int
    weighting: LabelWeighting = LabelWeighting()
    event_weighting: EventWeighting | None = None  # of the summary of the events before each window


class EpochBatchGenerator:
    """Augments, labels and packs the training sequences. Every epoch has `step_count` steps."""

    def __init__(
        self,
        sequences: EventSequences,
        item_count: int,
        time_encoder: TimeEncoder,
        options: BatchingOptions,
        task: Task,
        sampler: NegativeSampler | None = None,
        augmentations: Sequence[Augmentation] = (),
    ):
        """Packs `sequences`, which are the users' training events, after `Model.prepare_sequences`.

        Raises:
            JaxrecError: If the task yields no input.
        """
        self._sequences, self._item_count, self._time_encoder = sequences, item_count, time_encoder
        self._options, self._task, self._sampler, self._augmentations = options, task, sampler, augmentations
        self._event_counts = sequences.count_events_by_item(item_count)
        self._get_seen_items = functools.cache(lambda: SeenItems(sequences, item_count))
        self._windows = self._create_windows(sequences)
        self._plan = EpochPlan.from_batch_size(
            self._windows.lengths, options.max_length, options.max_sequences_per_row, options.batch_size
        )

    @property
    def step_count(self) -> int:
        """The number of steps in an epoch."""
        return self._plan.step_count

    @property
    def shape_key(self) -> Hashable:
        """A value that is equal for generators whose batches have equal shapes, unless an augmentation grows them."""
        plan, column_names = self._plan, tuple(self._sequences.columns)
        return plan.step_count, self.token_count, plan.max_sequence_count, self._sampler, column_names

    @property
    def token_count(self) -> int:
        """The number of positions in an epoch, including padding."""
        return self._plan.step_count * self._plan.rows_per_step * self._options.max_length

    def generate_epoch(self, epoch_index: int) -> TrainingBatch:
        """Returns every step of an epoch, with a leading axis of steps. Epochs are indexed from 0."""
        sequences, windows, plan = self._sequences, self._windows, self._plan
        rng = np.random.default_rng([self._options.seed, epoch_index])
        if self._augmentations:
            sequences = self._augment_sequences(epoch_index)
        if self._sequences.basket_numbers is not None:
            sequences = shuffle_baskets(sequences, rng)
        if sequences is not self._sequences:
            windows = self._create_windows(sequences)
        if self._augmentations:
            plan = plan.repack(windows.lengths)

        inputs = windows.sample(rng)
        packer = Packer(inputs, plan.shuffle(inputs.lengths, rng))
        labeled = self._task.label_inputs(inputs, self._item_count, rng)
        has_label = labeled.label_event_indices != NO_LABEL
        label_weights = input_weights = None
        if (event_weights := self._options.weighting.compute_label_weights(inputs)) is not None:
            weights = has_label * event_weights[labeled.label_event_indices]
            has_label, label_weights = weights > 0, packer.scatter_to_rows(normalize_weights(weights))
        if (event_weights := self._options.weighting.compute_column_weights(inputs)) is not None:
            input_weights = packer.scatter_to_rows(normalize_weights(event_weights[packer.event_indices]))
        labels = np.where(has_label, inputs.item_indices[labeled.label_event_indices], 0)
        columns = {
            name: np.where(has_label, values[labeled.label_event_indices], 0).astype(np.float32)
            for name, values in inputs.columns.items()
        }
        batch = TrainingBatch(
            inputs=packer.create_batch(labeled.item_indices, self._time_encoder, labeled.request_times),
            labels=packer.scatter_to_rows(labels),
            columns={name: packer.scatter_to_rows(values) for name, values in columns.items()},
            max_sequence_count=plan.max_sequence_count,
            label_weights=label_weights,
            input_weights=input_weights,
        )
        if (weighting := self._options.event_weighting) is not None:
            # A window that has earlier events fills its row.
            prefixes = replace(sequences[windows.user_indices], end_offsets=inputs.start_offsets)
            summary = summarize_prefixes(prefixes, packer.plan, weighting, self._time_encoder)
            batch = replace(batch, inputs=batch.inputs._replace(summary=summary))
        if self._sampler is None:
            return batch

        user_indices = windows.user_indices[packer.sequence_indices]
        context = SamplingContext(self._event_counts, plan.step_count, labels, user_indices, self._get_seen_items)
        negatives = draw_negatives(self._sampler, context, rng)
        if self._sampler.is_shared:
            return replace(batch, shared_negatives=negatives)
        packed_negatives = jax.tree.map(lambda x: np.stack(list(map(packer.scatter_to_rows, x.T)), axis=-1), negatives)
        return replace(batch, negatives=packed_negatives)

    def _create_windows(self, sequences: EventSequences) -> InputWindows:
        inputs, user_indices = self._task.select_inputs(sequences)
        if not inputs.lengths.any() and sequences.basket_numbers is not None:
            raise JaxrecError(
                "No user has two training baskets, so there is no next basket to learn from. "
                "With train.next_basket=false, the model learns from the order within baskets."
            )
        if not inputs.lengths.any():
            raise JaxrecError("No user has two training events, so there is no next item to learn from.")
        covers_all_events = self._options.uses_all_windows and self._task.supports_windows
        return InputWindows(inputs, user_indices, self._options.max_length, covers_all_events)

    def _augment_sequences(self, epoch_index: int) -> EventSequences:
        # The copy has no held-out event, and an augmentation may modify it in place.
        sequences = self._sequences.take_events(self._sequences.get_flat_indices()[1], self._sequences.lengths)
        for stream, augmentation in enumerate(self._augmentations, start=1):
            rng = np.random.default_rng([self._options.seed, epoch_index, stream])
            sequences = apply_augmentation(augmentation, sequences, self._item_count, rng)
        return sequences
