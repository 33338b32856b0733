"""The `loss.*`, `contrastive.*` and `train.*` config fields."""

from dataclasses import dataclass
from typing import Literal

from jaxrec.common.fields import FieldScope, define_field


@dataclass(frozen=True)
class LossConfig:
    kind: Literal["softmax", "binary", "sampled_softmax", "gbce"] = define_field(
        "softmax", "The loss on each label. It also selects the default negative sampler."
    )
    weight: float = define_field(1.0, "The weight of that loss. 0 removes it, so that a custom loss replaces it.", ge=0)
    negatives: int = define_field(256, "sampled_softmax and gbce: the number of negatives that a step shares.", ge=1)
    popularity_power: float = define_field(
        0.0, "sampled_softmax: negatives are drawn in proportion to (count + 1) to this power.", ge=0, le=1
    )
    calibration: float = define_field(
        0.75, "gbce: the paper's t, from the plain binary loss (0) to a calibrated one (1).", ge=0, le=1
    )
    auxiliary_weight: float = define_field(
        0.0, "The weight of a label whose event type is neither a target nor negative, where a target's is 1.", ge=0
    )
    event_weight_power: float = define_field(
        1.0,
        "The exponent of the values of data.weight_column. 0 ignores them, and 0.5 reduces their spread.",
        ge=0,
        le=1,
    )
    mask_rate: float = define_field(0.2, "Masked-item models: the probability that a position is a label.", gt=0, le=1)


@dataclass(frozen=True)
class ContrastiveConfig:
    weight: float = define_field(0.0, "The weight of temporal contrastive learning (TCL). 0 disables it.", ge=0)
    window: int = define_field(30, "Events at most this many days from an anchor are its positives.", ge=0, lt=2**30)
    temperature: float = define_field(0.05, "The divisor of cosine similarities.", gt=0)
    form: Literal["sequence", "batch"] = define_field(
        "sequence", "A positive is compared with the rest of its sequence, or with the batch outside the window."
    )


@dataclass(frozen=True)
class TrainConfig:
    epochs: int = define_field(100, "The maximum number of epochs.", ge=1)
    batch_size: int = define_field(128, "The mean number of sequences in a step.", ge=1)
    users_per_row: int | None = define_field(
        None, "The maximum number of sequences in a packed row. 1 gives an ordinary padded batch.", ge=1
    )
    task: Literal["auto", "last_item"] = define_field(
        "auto",
        "`auto` predicts every next item or, for a masked model, masked items. `last_item` trains on every prefix with "
        "a label at its last position only, so the model may be non-causal.",
    )
    next_basket: bool | None = define_field(
        None,
        "Under basket evaluation, train each position on an item of the next basket, and ignore the order within a "
        "basket. False trains on each next event. `none`: if repeats are common, or baskets average 3 events or more.",
    )
    learning_rate: float = define_field(1e-3, "The peak learning rate.", gt=0)
    schedule: Literal["constant", "cosine", "linear"] = define_field(
        "constant", "The learning rate after the warm-up. `cosine` and `linear` reach zero at the end of train.epochs."
    )
    warmup_steps: int = define_field(0, "The number of steps over which the learning rate rises from zero.", ge=0)
    gradient_clip_norm: float | None = define_field(None, "The maximum global norm of a step's gradient.", gt=0)
    beta2: float = define_field(0.999, "Adam's decay rate for squared gradients.", ge=0, lt=1)
    weight_decay: float = define_field(0.0, "The coefficient of an L2 penalty, which is added to the gradient.", ge=0)
    decoupled_decay: float = define_field(0.0, "AdamW's weight decay, which bypasses Adam's moments.", ge=0)
    averaging: float = define_field(
        0.0, "Test and serve a running average of the parameters, over about this fraction of training.", ge=0, le=1
    )
    windows: Literal["newest", "all"] = define_field(
        "newest", "Train on each user's last data.max_len events, or also on random windows that cover the rest."
    )
    sparse_updates: bool | None = define_field(
        False, "Update only the item rows that a step uses. Needs a sampled loss. `none`: if there are over 100,000."
    )
    item_shards: int = define_field(
        1,
        "The number of devices among which the rows of each item table are divided. It must divide the device count, "
        "and may change when a run resumes.",
        scope=FieldScope.EXECUTION,
        ge=1,
    )
    validate_every: int = define_field(1, "Epochs between validations. The last epoch is always validated.", ge=1)
    select_by: Literal["full", "sampled"] = define_field(
        "full", "The protocol of train.selection_metric.", scope=FieldScope.SELECTION
    )
    selection_metric: str = define_field(
        "ndcg@10", "The validation metric that selects the checkpoint.", scope=FieldScope.SELECTION
    )
    patience: int | None = define_field(
        10, "Stop early after this many epochs without a better validation score.", ge=1
    )
    patience_steps: int = define_field(
        400, "Early stopping also requires this many steps, because a small log's epochs are short.", ge=0
    )
    refit: bool | None = define_field(
        None, "After the test, train the model to serve on all events. By default only under a time split."
    )
