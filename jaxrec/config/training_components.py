"""Maps the `loss.*`, `contrastive.*` and `train.*` fields, and a config's custom components, to training objects."""

from jaxrec.common.errors import JaxrecError
from jaxrec.config.evaluation import is_higher_better
from jaxrec.config.schema import Config
from jaxrec.data.catalog import ItemCatalog
from jaxrec.data.sequences import EventSequences
from jaxrec.models.base import DatasetDimensions, Model
from jaxrec.objectives.augmentations import Augmentation
from jaxrec.objectives.contrastive import TemporalContrastiveLoss
from jaxrec.objectives.loss import Loss
from jaxrec.objectives.objective import Objective
from jaxrec.objectives.sampled import BinaryLoss, GeneralizedBinaryLoss, SampledSoftmaxLoss
from jaxrec.objectives.samplers import NegativeSampler, SharedPopularitySampler, UnseenItemSampler
from jaxrec.objectives.softmax import SoftmaxLoss
from jaxrec.objectives.tasks import LastItemTask, MaskedItemTask, NextItemTask, Task
from jaxrec.parallel.chunks import get_chunk_sizes
from jaxrec.parallel.mesh import create_mesh
from jaxrec.training.gradients import GradientComputation
from jaxrec.training.history import SelectionCriterion
from jaxrec.training.input_pipeline import BatchingOptions, EpochBatchGenerator
from jaxrec.training.label_weights import LabelWeighting
from jaxrec.training.optimizers import Adam, OptimizerFactory, OptimizerSpec, create_cosine_decay, create_linear_decay
from jaxrec.training.step import TrainStep

_SPARSE_UPDATE_MIN_ITEMS = 100_001
_DECAY_FUNCTIONS = {"constant": None, "cosine": create_cosine_decay, "linear": create_linear_decay}


def uses_full_softmax(config: Config) -> bool:
    """Returns whether every step scores the whole catalog."""
    return config.loss.kind == "softmax" and config.loss.weight > 0


def build_task(config: Config) -> Task:
    """Returns the custom task, or the one that `train.task` and the model select."""
    if custom_tasks := config.get_components(Task):
        return custom_tasks[0]
    if config.train.task == "last_item":
        if config.model.masked:
            raise JaxrecError(f"train.task=last_item needs a next-item model, but {config.recipe} is a masked model.")
        return LastItemTask()
    return MaskedItemTask(config.loss.mask_rate) if config.model.masked else NextItemTask()


def build_negative_sampler(config: Config) -> NegativeSampler | None:
    """Returns the custom sampler, or the one that `loss.kind` selects. The full softmax needs none."""
    if custom_samplers := config.get_components(NegativeSampler):
        if uses_full_softmax(config) and not config.get_components(Loss):
            raise JaxrecError(
                f"No loss uses the negatives of {type(custom_samplers[0]).__name__}, because loss.kind is softmax. "
                "Set loss.kind to binary, sampled_softmax or gbce."
            )
        return custom_samplers[0]
    return {
        "softmax": None,
        "binary": UnseenItemSampler(),
        "sampled_softmax": SharedPopularitySampler(config.loss.negatives, config.loss.popularity_power),
        "gbce": SharedPopularitySampler(config.loss.negatives),
    }[config.loss.kind]


def build_losses(config: Config, item_count: int) -> tuple[Loss, ...]:
    """Returns the label loss, TCL and the custom losses, except those whose weight is 0."""
    weight, contrastive = config.loss.weight, config.contrastive
    label_loss = {
        "softmax": SoftmaxLoss(build_task(config).label_fraction, get_chunk_sizes().score_count, weight=weight),
        "binary": BinaryLoss(weight=weight),
        "sampled_softmax": SampledSoftmaxLoss(weight=weight),
        "gbce": GeneralizedBinaryLoss(item_count, config.loss.calibration, weight=weight),
    }[config.loss.kind]
    contrastive_loss = TemporalContrastiveLoss(
        contrastive.window, contrastive.temperature, contrastive.form, weight=contrastive.weight
    )
    losses = tuple(loss for loss in (label_loss, contrastive_loss, *config.get_components(Loss)) if loss.weight)
    if not losses:
        raise JaxrecError("loss.weight is 0, and the config has no other loss.")
    return losses


def build_optimizer_spec(config: Config) -> OptimizerSpec:
    """Returns the custom optimizer or Adam, with the schedule, the L2 penalty and gradient clipping."""
    train = config.train
    custom_factories = config.get_components(OptimizerFactory)
    return OptimizerSpec(
        factory=custom_factories[0] if custom_factories else Adam(train.beta2, train.decoupled_decay or None),
        learning_rate=train.learning_rate,
        warmup_steps=train.warmup_steps,
        create_decay=_DECAY_FUNCTIONS[train.schedule],
        weight_decay=train.weight_decay or None,
        gradient_clip_norm=train.gradient_clip_norm,
    )


def build_selection_criterion(config: Config) -> SelectionCriterion:
    """Returns the criterion of `train.select_by` and `train.selection_metric`."""
    return SelectionCriterion(config.train.select_by, config.train.selection_metric, is_higher_better(config))


def build_batch_generator(config: Config, sequences: EventSequences, catalog: ItemCatalog) -> EpochBatchGenerator:
    """Returns the input pipeline for the users' training `sequences`."""
    model = config.model.clone(sizes=DatasetDimensions.from_catalog(catalog, config.data.max_len))
    options = BatchingOptions(
        max_length=config.data.max_len,
        batch_size=config.train.batch_size,
        max_sequences_per_row=config.train.users_per_row,
        uses_all_windows=config.train.windows == "all",
        seed=config.seed,
        weighting=_build_label_weighting(config, catalog),
        event_weighting=model.event_weighting,
    )
    return EpochBatchGenerator(
        model.prepare_sequences(catalog.select_training_events(sequences)),
        catalog.item_count,
        catalog.time_encoder,
        options,
        task=build_task(config),
        sampler=build_negative_sampler(config),
        augmentations=config.get_components(Augmentation),
    )


def _build_label_weighting(config: Config, catalog: ItemCatalog) -> LabelWeighting:
    types, type_weights = catalog.event_types, None
    if types is not None and len(types.target_names) < len(types.names):
        weights = dict.fromkeys(types.target_names, 1.0) | dict.fromkeys(types.negative_names, 0.0)
        type_weights = (0.0, *(weights.get(name, config.loss.auxiliary_weight) for name in types.names))
    return LabelWeighting(type_weights, config.loss.event_weight_power)


def build_train_step(config: Config, model: Model, steps_per_epoch: int) -> TrainStep:
    """Returns the training step of `model`, which has its dimensions set."""
    item_count, chunk_sizes = model.sizes.items, get_chunk_sizes()
    max_microbatch_tokens = chunk_sizes.token_count
    if uses_full_softmax(config) and not model.has_dot_product_scores:  # only a dot-product softmax chunks its scores
        max_microbatch_tokens = min(max_microbatch_tokens, chunk_sizes.score_count // item_count)
    uses_sparse_updates = config.train.sparse_updates
    if uses_sparse_updates is None:
        uses_sparse_updates = item_count >= _SPARSE_UPDATE_MIN_ITEMS and not uses_full_softmax(config)
    # Without a schedule the step is independent of train.epochs, so runs of any length share its compilation.
    has_schedule = config.train.schedule != "constant" or bool(config.get_components(OptimizerFactory))
    objective = Objective(model, build_losses(config, item_count))
    return TrainStep(
        gradients=GradientComputation(objective, create_mesh(), max_microbatch_tokens, config.train.item_shards),
        optimizer_spec=build_optimizer_spec(config),
        total_step_count=config.train.epochs * steps_per_epoch if has_schedule else 0,
        averaging=config.train.averaging,
        uses_sparse_updates=uses_sparse_updates,
    )
