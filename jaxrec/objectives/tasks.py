"""Training tasks: which sequences a model reads, and which item it must predict at each position."""

from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

import numpy as np
from jaxtyping import Int

from jaxrec.common.components import Component
from jaxrec.data.baskets import find_basket_bounds, mark_basket_starts, select_last_baskets
from jaxrec.data.sequences import MASK, EventSequences

NO_LABEL = -1  # in `LabeledInputs.label_event_indices`


class LabeledInputs(NamedTuple):
    """The model's input and the label at each of the N events of U sequences, in `get_flat_indices` order."""

    item_indices: Int[np.ndarray, " N"]
    label_event_indices: Int[np.ndarray, " N"]  # the event whose item is the label, or `NO_LABEL`
    request_times: Int[np.ndarray, " U"] | None  # of the event after each sequence; None means its last event's


@dataclass(frozen=True)
class Task(Component):
    """Turns users' training sequences into labeled inputs."""

    kind: ClassVar[str] = "task"
    is_exclusive: ClassVar[bool] = True
    # Whether a position's label is part of a later position's input, so that the model must not read later positions.
    requires_causal_model: ClassVar[bool] = True
    # Whether `train.windows=all` adds windows over the events that precede a sequence's last `data.max_len`.
    supports_windows: ClassVar[bool] = True

    @property
    def label_fraction(self) -> float:
        """The approximate fraction of positions that have a label. It only sizes chunks of work."""
        return 1.0

    def select_inputs(self, sequences: EventSequences) -> tuple[EventSequences, Int[np.ndarray, " U"]]:
        """Returns the input sequences as slices of `sequences`, and the index of the sequence that each comes from.

        The caller drops empty inputs, and truncates the others to their last `data.max_len` events.
        """
        raise NotImplementedError

    def label_inputs(self, inputs: EventSequences, item_count: int, rng: np.random.Generator) -> LabeledInputs:
        """Returns one epoch's labels for the truncated `inputs`."""
        raise NotImplementedError


@dataclass(frozen=True)
class NextItemTask(Task):
    """Predicts an item of the next basket at every position. A sequence's last basket is only a label.

    Without `basket_numbers`, each event is a basket. With them, the positions of a basket take the events of the next
    one in turn, from its last position, which samples without replacement if the baskets are shuffled.
    """

    def select_inputs(self, sequences: EventSequences) -> tuple[EventSequences, Int[np.ndarray, " U"]]:
        end_offsets = select_last_baskets(sequences).start_offsets
        return replace(sequences, end_offsets=end_offsets), np.arange(len(sequences))

    def label_inputs(self, inputs: EventSequences, item_count: int, rng: np.random.Generator) -> LabeledInputs:
        _, event_indices = inputs.get_flat_indices()
        request_times = inputs.timestamps_us[inputs.end_offsets]
        _, next_starts = find_basket_bounds(inputs, event_indices)
        _, next_ends = find_basket_bounds(inputs, next_starts)
        label_event_indices = next_starts + (next_starts - 1 - event_indices) % (next_ends - next_starts)
        return LabeledInputs(inputs.item_indices[event_indices], label_event_indices, request_times)


@dataclass(frozen=True)
class LastItemTask(NextItemTask):
    """Trains on every prefix of a sequence, with a label at its last position only. The model may be non-causal."""

    requires_causal_model: ClassVar[bool] = False
    supports_windows: ClassVar[bool] = False  # the prefixes already cover every event

    @property
    def label_fraction(self) -> float:
        return 0.2

    def select_inputs(self, sequences: EventSequences) -> tuple[EventSequences, Int[np.ndarray, " U"]]:
        sequence_indices, event_indices = sequences.get_flat_indices()
        prefixes, (basket_starts, _) = sequences[sequence_indices], find_basket_bounds(sequences, event_indices)
        return replace(prefixes, end_offsets=np.maximum(prefixes.start_offsets, basket_starts)), sequence_indices

    def label_inputs(self, inputs: EventSequences, item_count: int, rng: np.random.Generator) -> LabeledInputs:
        labeled = super().label_inputs(inputs, item_count, rng)
        label_event_indices = inputs.end_offsets
        if inputs.basket_numbers is not None:  # a basket has a prefix for each of its events
            label_event_indices = rng.integers(*find_basket_bounds(inputs, inputs.end_offsets))
        all_labels = np.full(len(labeled.item_indices), NO_LABEL)
        all_labels[np.cumsum(inputs.lengths) - 1] = label_event_indices
        return labeled._replace(label_event_indices=all_labels)


@dataclass(frozen=True)
class MaskedItemTask(Task):
    """Predicts randomly selected items from both sides, as BERT4Rec does.

    A selected item is replaced by the mask token (80%), replaced by a random item (10%) or kept (10%). The events of a
    basket are selected and replaced together, so that none is predicted from the others.
    """

    mask_rate: float = 0.2

    requires_causal_model: ClassVar[bool] = False

    @property
    def label_fraction(self) -> float:
        return self.mask_rate

    def select_inputs(self, sequences: EventSequences) -> tuple[EventSequences, Int[np.ndarray, " U"]]:
        return sequences, np.arange(len(sequences))

    def label_inputs(self, inputs: EventSequences, item_count: int, rng: np.random.Generator) -> LabeledInputs:
        _, event_indices = inputs.get_flat_indices()
        is_start = mark_basket_starts(inputs)
        draws = rng.random(np.count_nonzero(is_start), np.float32) / self.mask_rate  # a draw below 1 selects a basket
        draws = draws[np.cumsum(is_start) - 1]
        random_items = rng.integers(1, item_count + 1, len(event_indices), np.int32)
        item_indices = np.select([draws < 0.8, draws < 0.9], [MASK, random_items], inputs.item_indices[event_indices])
        return LabeledInputs(item_indices, np.where(draws < 1, event_indices, NO_LABEL), request_times=None)
