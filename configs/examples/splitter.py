"""A custom splitter: holds out the last events of a random sample of users. All other users only train.

jaxrec --config configs/examples/splitter.py --config.components.UserSampleSplitter.user_fraction=0.2
"""

from dataclasses import dataclass

import numpy as np

import jaxrec


@dataclass(frozen=True)
class UserSampleSplitter(jaxrec.Splitter):
    user_fraction: float = jaxrec.define_field(0.5, "The fraction of users who are evaluated.", gt=0, le=1)
    event_count: int = jaxrec.define_field(2, "A sampled user's number of events in each held-out split.", ge=1)
    seed: int = jaxrec.define_field(0, "Seeds the sample of users.", ge=0)

    def split_events(self, sequences: jaxrec.EventSequences) -> jaxrec.SplitAssignment:
        # The result must be deterministic: resuming and `evaluate` split the data again.
        is_sampled = np.random.default_rng(self.seed).random(len(sequences)) < self.user_fraction
        is_sampled &= sequences.lengths > 2 * self.event_count

        user_indices, event_indices = sequences.get_flat_indices()
        later_event_counts = sequences.end_offsets[user_indices] - 1 - event_indices
        is_held_out = is_sampled[user_indices] & (later_event_counts < 2 * self.event_count)

        event_splits = np.full(len(event_indices), jaxrec.SplitAssignment.TRAIN)
        event_splits[is_held_out] = jaxrec.SplitAssignment.VALIDATION
        event_splits[is_held_out & (later_event_counts < self.event_count)] = jaxrec.SplitAssignment.TEST
        return jaxrec.SplitAssignment(event_splits, notes=(f"Held out events of {is_sampled.sum():,} users.",))


def get_config(recipe="sasrec_softmax"):
    return jaxrec.get_config(f"demo:{recipe}").with_components(UserSampleSplitter())
