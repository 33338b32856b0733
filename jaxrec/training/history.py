"""The record of completed epochs, and the criterion that selects one of them."""

from dataclasses import dataclass, field
from typing import NotRequired, TypedDict


class EpochRecord(TypedDict):
    """One entry of `history.json`."""

    epoch: int  # from 1
    step: int  # the number of steps completed by its end
    loss: float  # the mean over its steps
    epoch_s: float
    validation: NotRequired[dict[str, dict[str, float]]]  # by protocol and metric
    validation_s: NotRequired[float]
    scalars: NotRequired[dict[str, float]]  # recorded by callbacks


@dataclass
class TrainingHistory:
    """The completed epochs of a run. A checkpoint stores it under these field names, so early stopping resumes too."""

    epochs: list[EpochRecord] = field(default_factory=list)
    seconds_into_epoch: float = 0.0


@dataclass(frozen=True)
class SelectionCriterion:
    """The validation metric that selects the checkpoint."""

    protocol: str
    metric: str
    higher_is_better: bool = True

    def get_score(self, epoch: EpochRecord) -> float:
        """Returns the metric's value in a validated epoch."""
        return epoch["validation"][self.protocol][self.metric]

    def find_best_epoch(self, history: TrainingHistory) -> EpochRecord | None:
        """Returns the earliest epoch with the best score, or None if none was validated."""
        validated_epochs = [epoch for epoch in history.epochs if "validation" in epoch]
        select_best = max if self.higher_is_better else min
        return select_best(validated_epochs, key=self.get_score, default=None)
