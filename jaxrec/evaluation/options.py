"""The `eval.*` config fields."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from jaxrec.common.fields import FieldScope, define_field

MAX_NEGATIVE_COUNT = 10_000  # for one target


@dataclass(frozen=True)
class EvalConfig:
    """The evaluation protocol."""

    scope: ClassVar[FieldScope] = FieldScope.PROTOCOL

    seed: int = define_field(0, "Seeds the negatives and any sample of users.", ge=0, lt=2**32)
    negatives: int = define_field(
        100, "The number of negatives for each target under the sampled protocols.", ge=1, le=MAX_NEGATIVE_COUNT
    )
    negatives_path: str | None = define_field(
        None,
        "A `user,item` table of negatives to use instead of sampling them. It may have a `split` column.",
        is_path=True,
    )
    validation_negatives_path: str | None = define_field(
        None,
        "A `user,item` table of negatives for validation. Defaults to eval.negatives_path.",
        scope=FieldScope.SELECTION,
        is_path=True,
    )
    popular: bool = define_field(False, "Also rank among negatives sampled by popularity.")
    exclude_seen: bool | None = define_field(
        None,
        "Exclude a user's seen items from the full ranking. By default, unless over 5% of a user's training events "
        "are repeats on average.",
    )
    target_time: bool = define_field(
        True, "Use the target's timestamp as the request time of time-aware models, instead of the last event's."
    )
    targets: Literal["auto", "last", "each"] = define_field(
        "auto",
        "Whether a user's last held-out event is the target, or each one. `auto` is `last` under leave-one-out and the "
        "time split, and `each` under a given split or a custom splitter.",
    )
    tied_events: Literal["auto", "basket", "sequence"] = define_field(
        "auto",
        "`basket` predicts all events of one timestamp from strictly earlier ones. `sequence` predicts one event, with "
        "earlier tied events in its history. `auto` is `sequence` if data.split is leave_one_out or the split is "
        "given, and otherwise `basket`.",
    )
    validation_users: int | None = define_field(
        50_000, "Validate on a fixed sample of at most this many users.", scope=FieldScope.SELECTION, ge=1
    )

    def get_negatives_path(self, split: str) -> str | None:
        """Returns the path of the supplied negatives for `split`, or None if they are sampled."""
        if split == "validation" and self.validation_negatives_path:
            return self.validation_negatives_path
        return self.negatives_path
