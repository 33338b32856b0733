"""Custom losses, augmentations, samplers, optimizers and callbacks."""

from dataclasses import dataclass, make_dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from builders import create_random_dataset, create_random_params, create_tiny_config, mark_slow_except
from custom_models import MeanModel, create_config
from training_builders import assert_trees_close, create_batch_generator, create_training_setup

import jaxrec
from jaxrec.config.training_components import build_negative_sampler, build_optimizer_spec
from jaxrec.storage.checkpoints import Checkpoints
from jaxrec.storage.run_directory import RunDirectory
from jaxrec.storage.saved_config import find_config_differences, save_config
from jaxrec.training.history import TrainingHistory
from jaxrec.training.loop import run_training
from jaxrec.training.run import TrainingRun

pytestmark = pytest.mark.usefixtures("exact_products")


@dataclass(frozen=True)
class SpreadLoss(jaxrec.Loss):
    """It is not a sum over rows, and depends on the global item indices."""

    scale: float = 1.0

    def compute_loss(self, outputs, batch, key):
        return self.scale * (outputs.query.hidden * jnp.sin(batch.inputs.items)[..., None]).std()

    def count_terms(self, batch):
        return 1


@dataclass(frozen=True)
class Duplication(jaxrec.Augmentation):
    def augment_sequences(self, sequences, rng):
        return sequences.map_sequences(lambda event_indices: np.repeat(event_indices, 2))


@dataclass(frozen=True)
class NamedOptimizer(jaxrec.OptimizerFactory):
    optimizer_name: str = "sgd"

    def create_optimizer(self, learning_rate, total_step_count):
        return {
            "sgd": optax.sgd(learning_rate),
            "noisy_sgd": optax.noisy_sgd(learning_rate, key=0),
            "adafactor": optax.adafactor(learning_rate, min_dim_size_to_factor=2),
            "polyak_sgd": optax.polyak_sgd(learning_rate),
            "lbfgs": optax.lbfgs(linesearch=optax.scale_by_backtracking_linesearch(3)),
            "one_cycle": optax.sgd(optax.cosine_onecycle_schedule(max(10, total_step_count), 0.1)),
        }[self.optimizer_name]


def test_component_fields_are_overridden_by_dotted_name():
    config = create_tiny_config("sasrec").with_components(SpreadLoss())
    assert config.override({"components.SpreadLoss.scale": "2"}).components == (SpreadLoss(2.0),)


@pytest.mark.parametrize(
    ("components", "message"),
    [
        ([SpreadLoss], "not a component"),
        ([SpreadLoss(), SpreadLoss(2)], "2 components of class SpreadLoss"),
        ([NamedOptimizer(), type("Other", (NamedOptimizer,), {})()], "only one"),
        ([type("Plain", (jaxrec.Loss,), {"__annotations__": {"rate": float}, "rate": 0.1})()], "@dataclass"),
    ],
)
def test_invalid_components_are_rejected(components, message):
    with pytest.raises(jaxrec.JaxrecError, match=message):
        create_tiny_config("sasrec").with_components(*components)


@pytest.mark.parametrize("field_name", ["sizes", "name", "parent"])
def test_component_field_with_the_name_of_a_model_field_identifies_the_run(field_name, tmp_path):
    loss_class = make_dataclass("Custom", [(field_name, int, 1)], bases=(jaxrec.Loss,), frozen=True)
    config, run_directory = create_tiny_config("sasrec").with_components(loss_class()), RunDirectory(tmp_path)
    save_config(run_directory, config)
    dotted_name = f"components.Custom.{field_name}"
    assert find_config_differences(run_directory, config.override({dotted_name: 2})) == {dotted_name: (1, 2)}


@pytest.mark.parametrize(
    ("interface", "field_name"),
    [
        (jaxrec.Loss, "scope"),
        (jaxrec.Loss, "kind"),
        (SpreadLoss, "view_count"),
        (jaxrec.Splitter, "is_exclusive"),
        (jaxrec.Metric, "name"),
        (jaxrec.Callback, "should_stop"),
    ],
)
def test_field_with_the_name_of_an_interface_member_is_rejected(interface, field_name):
    component_class = make_dataclass("Custom", [(field_name, str, "value")], bases=(interface,), frozen=True)
    with pytest.raises(jaxrec.JaxrecError, match=f"Custom can't have a field named {field_name}"):
        create_tiny_config("sasrec").with_components(component_class())


@pytest.mark.parametrize(
    ("loss_class", "message"),
    [
        (type("Custom", (jaxrec.Loss,), {"weight": 0.1}), "Custom.weight has no type annotation"),
        (dataclass(frozen=True)(type("Custom", (SpreadLoss,), {"scale": 2})), "Custom.scale has no type annotation"),
        (type("Custom", (type("Mixin", (), {"weight": 0.1}), SpreadLoss), {}), "Mixin.weight has no type annotation"),
        (type("Custom", (jaxrec.Loss,), {"__annotations__": {"weight": float}, "weight": 0.1}), "@dataclass"),
    ],
)
def test_class_attribute_that_shadows_a_field_is_rejected(loss_class, message):
    with pytest.raises(jaxrec.JaxrecError, match=message):
        create_tiny_config("sasrec").with_components(loss_class())


@pytest.mark.parametrize("slots", [False, True])
def test_annotated_attribute_changes_an_inherited_default(slots):
    loss_class = make_dataclass("Custom", [("weight", float, 0.1)], bases=(SpreadLoss,), frozen=True, slots=slots)
    config = create_tiny_config("sasrec").with_components(loss_class())
    assert config.get_fields()["components.Custom.weight"].value == 0.1


def test_custom_loss_is_weighted_and_computed_once_on_the_whole_step():
    config = create_config(MeanModel())
    plain, extended = create_training_setup(config), create_training_setup(config.with_components(SpreadLoss(weight=3)))
    params, inputs = create_random_params(plain.model), plain.get_batch().inputs

    def compute_spread(params):
        return 3 * (plain.model.apply({"params": params}, inputs)[0].hidden * np.sin(inputs.items)[..., None]).std()

    expected = jax.tree.map(
        np.add, plain.compute_gradients(params), jax.jit(jax.value_and_grad(compute_spread))(params)
    )
    assert_trees_close(extended.compute_gradients(params, max_microbatch_tokens=36), expected)


def test_custom_loss_sees_global_indices_under_sparse_updates():
    config = create_tiny_config("sasrec_sampled", model__blocks=0, loss__negatives=8).with_components(SpreadLoss())
    setup = create_training_setup(config, create_random_dataset(items=2000))
    assert_trees_close(setup.run_steps(1), setup.with_dense_updates().run_steps(1))


def test_extra_columns_reach_a_loss_at_the_position_of_their_label():
    dataset = create_random_dataset()
    columns = {"price": dataset.events.item_indices / 4}
    dataset = replace(dataset, events=replace(dataset.events, columns=columns))
    epoch = create_batch_generator(create_tiny_config("sasrec").with_components(Duplication()), dataset).generate_epoch(
        0
    )
    np.testing.assert_array_equal(epoch.columns["price"], epoch.labels / 4)


def test_augmentation_that_adds_events_keeps_the_step_count_and_loses_none():
    config, dataset = create_tiny_config("sasrec_softmax", data__max_len=40), create_random_dataset()
    plain = create_batch_generator(config, dataset).generate_epoch(0)
    augmented = create_batch_generator(config.with_components(Duplication()), dataset).generate_epoch(0)
    assert len(augmented.labels) == len(plain.labels)
    assert np.count_nonzero(augmented.labels) == np.sum(2 * dataset.train.lengths - 1)
    assert max(len(np.unique(step[step > 0])) for step in augmented.inputs.segments) <= augmented.max_sequence_count


def test_augmentation_receives_no_held_out_event():
    event_counts, dataset = [], create_random_dataset()

    class Counting(jaxrec.Augmentation):
        def augment_sequences(self, sequences, rng):
            event_counts.append(len(sequences.item_indices))
            return sequences

    create_batch_generator(create_tiny_config("sasrec").with_components(Counting()), dataset).generate_epoch(0)
    assert event_counts == [dataset.train.lengths.sum()]


@pytest.mark.parametrize(
    ("interface", "methods", "message"),
    [
        (jaxrec.Augmentation, {"augment_sequences": lambda self, sequences, rng: sequences[1:]}, "of 60 sequences"),
        (
            jaxrec.Augmentation,
            {
                "augment_sequences": lambda self, sequences, rng: replace(
                    sequences, item_indices=-sequences.item_indices
                )
            },
            "item index outside",
        ),
        (jaxrec.NegativeSampler, {"sample_negatives": lambda self, context, rng: context.labels}, "must return"),
        (
            jaxrec.NegativeSampler,
            {"sample_negatives": lambda self, context, rng: jaxrec.Negatives(context.labels[:, None] + 999)},
            "item index outside",
        ),
    ],
)
def test_invalid_result_of_a_host_component_is_rejected(interface, methods, message):
    config = create_tiny_config("sasrec").with_components(type("Invalid", (interface,), methods)())
    with pytest.raises(jaxrec.JaxrecError, match=f"Invalid.*{message}"):
        create_batch_generator(config, create_random_dataset()).generate_epoch(0)


def test_sampler_that_no_loss_uses_is_rejected():
    with pytest.raises(jaxrec.JaxrecError, match="No loss uses the negatives"):
        build_negative_sampler(create_tiny_config("sasrec_softmax").with_components(jaxrec.NegativeSampler()))


@pytest.mark.parametrize("loss_kind", mark_slow_except(["binary", "sampled_softmax", "gbce"], "sampled_softmax"))
def test_per_label_negatives_give_the_loss_of_equal_shared_ones(loss_kind):
    setup = create_training_setup(create_config(MeanModel(), loss__kind=loss_kind))
    params, batch = create_random_params(setup.model), setup.get_batch()
    shared = jaxrec.Negatives(np.array([3, 9, 27]), np.log([0.5, 0.2, 0.1]).astype(np.float32))
    per_label = jax.tree.map(lambda x: np.broadcast_to(x, (*batch.labels.shape, 3)), shared)
    expected = setup.compute_gradients(params, replace(batch, negatives=None, shared_negatives=shared))
    assert_trees_close(
        setup.compute_gradients(params, replace(batch, negatives=per_label, shared_negatives=None)), expected
    )


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [("constant", [0, 0.5, 1, 1, 1]), ("linear", [0, 0.5, 1, 0.75, 0]), ("cosine", [0, 0.5, 1, 0.8536, 0])],
)
def test_learning_rate_warms_up_and_then_follows_the_schedule(schedule, expected):
    config = create_tiny_config("sasrec", train__schedule=schedule, train__warmup_steps=10, train__learning_rate=1)
    learning_rate = build_optimizer_spec(config).create_learning_rate(total_step_count=110)
    assert [learning_rate(step) for step in (0, 5, 10, 35, 110)] == pytest.approx(expected, abs=1e-4)


def test_gradient_is_clipped_before_the_optimizer():
    config = create_tiny_config("sasrec", train__gradient_clip_norm=1, train__learning_rate=1)
    optimizer = build_optimizer_spec(config.with_components(NamedOptimizer())).create_optimizer(10)
    gradients = np.array([3, 4], np.float32)
    np.testing.assert_allclose(optimizer.update(gradients, optimizer.init(gradients), gradients)[0], [-0.6, -0.8])


@pytest.mark.parametrize("name", mark_slow_except(["noisy_sgd", "adafactor", "polyak_sgd", "lbfgs"], "adafactor"))
def test_optimizer_with_unusual_state_trains_and_resumes_from_a_checkpoint(name, tmp_path):
    config = create_config(MeanModel(), "sasrec_sampled", loss__negatives=8).with_components(NamedOptimizer(name))
    setup = create_training_setup(config)
    state = setup.run_steps(1, setup.create_initial_state())
    with Checkpoints(tmp_path) as checkpoints:
        checkpoints.save(1, *state.to_checkpoint(), history={}, best_step=None)
        params, training_state, _ = checkpoints.restore(1, *state.to_checkpoint())
    resumed = setup.run_steps(1, type(state).from_checkpoint(params, training_state))
    assert not np.array_equal(resumed.params["item_table"], state.params["item_table"])
    assert_trees_close(resumed, setup.run_steps(2, setup.create_initial_state()), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("settings", "optimizer_name", "expected"),
    [({"train.warmup_steps": 5}, "sgd", False), ({"train.schedule": "cosine"}, "sgd", True), ({}, "one_cycle", True)],
)
def test_dependence_of_the_optimizer_on_the_step_count_is_detected(settings, optimizer_name, expected):
    config = create_tiny_config("sasrec").override(settings).with_components(NamedOptimizer(optimizer_name))
    assert build_optimizer_spec(config).depends_on_step_count({"weights": np.zeros(2, np.float32)}) == expected


def test_loop_calls_callbacks_in_order_and_accesses_no_file(tmp_path, monkeypatch):
    calls = []

    class Recorder(jaxrec.Callback):
        def on_train_begin(self, context):
            calls.append("begin")

        def on_epoch_end(self, context):
            calls.append(context.step // context.steps_per_epoch)

        def on_train_end(self, context):
            calls.append("end")

        def should_stop(self, history):
            return len(history.epochs) == 2

    monkeypatch.chdir(tmp_path)
    config, dataset = create_config(MeanModel()), create_random_dataset()
    setup, generator = create_training_setup(config, dataset), create_batch_generator(config, dataset)
    context = jaxrec.TrainingContext(setup.create_initial_state(), TrainingHistory(), 0, generator.step_count, 5)
    run_training([TrainingRun(setup.compiled_step, generator, setup.buffers, [Recorder()], context)])
    assert context.state.step == 2 * generator.step_count
    assert calls == ["begin", 1, 2, "end"]
    assert not list(tmp_path.iterdir())


def test_scalar_before_the_first_epoch_is_rejected():
    with pytest.raises(jaxrec.JaxrecError, match="before the first epoch ended"):
        jaxrec.TrainingContext(None, TrainingHistory(), 0, 1, 1).record_scalar("norm", 1.0)


@dataclass(frozen=True)
class PlainSampledSoftmax(jaxrec.Loss):
    partitioning = jaxrec.Partitioning.MICROBATCH

    def compute_loss(self, outputs, batch, key):
        scores = jaxrec.score_samples(outputs, batch)
        corrected = jnp.where(scores.is_valid_negative, scores.negative - scores.log_probabilities, -1e9)
        logsumexp = jax.nn.logsumexp(jnp.column_stack([scores.positive, corrected]), axis=1)
        return jnp.sum(logsumexp - scores.positive, where=scores.has_label)


def test_custom_sampled_softmax_equals_the_built_in_one_for_a_model_with_pointers():
    config = create_tiny_config("tempo", loss__negatives=8, model__blocks=0)
    built_in = create_training_setup(config)
    custom = create_training_setup(config.override({"loss.weight": 0}).with_components(PlainSampledSoftmax()))
    params = create_random_params(built_in.model)
    assert_trees_close(custom.compute_gradients(params), built_in.compute_gradients(params), atol=2e-4)
