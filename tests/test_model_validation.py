"""The checks that a custom model must pass before training."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from builders import create_interactions, mark_slow_except
from custom_models import MeanModel, average_history, create_config

import jaxrec
from jaxrec.models import BUILT_IN_MODELS, SASRec
from jaxrec.models.base import DatasetDimensions
from jaxrec.models.probing import ModelProbe
from jaxrec.models.scores import Pointers, Query
from jaxrec.models.validation import validate_model

ROWS, USERS, LATER = "mixes the rows of a batch", "mixes the users of a packed row", "reads later positions"


class FMLPRec(jaxrec.Model):
    """A literal port of FMLP-Rec (Zhou and others, 2022): a learned filter over the FFT of the whole row."""

    @nn.compact
    def encode(self, batch, train):
        max_len, dropout = self.sizes.max_len, nn.Dropout(0.5, deterministic=not train)
        x = dropout(nn.LayerNorm()(self.embed(batch.items) + self.table("position_table", max_len)[batch.positions]))
        weight = self.param("complex_weight", nn.initializers.normal(0.02), (1, max_len // 2 + 1, self.dim, 2))
        spectrum = jnp.fft.rfft(x, axis=1, norm="ortho") * jax.lax.complex(weight[..., 0], weight[..., 1])
        x = nn.LayerNorm()(x + dropout(jnp.fft.irfft(spectrum, n=max_len, axis=1, norm="ortho")))
        return nn.LayerNorm()(x + dropout(nn.Dense(self.dim)(nn.gelu(nn.Dense(4 * self.dim)(x)))))


class CausalConvolution(jaxrec.Model):
    """An FFT convolution of each history alone. Later positions affect earlier ones through rounding only."""

    always_bfloat16: bool = False

    @nn.compact
    def encode(self, batch, train):
        max_len, dtype = self.sizes.max_len, "bfloat16" if self.always_bfloat16 else self.dtype
        same_history = jaxrec.visible(batch, causal=False)[..., None]
        x = self.embed(batch.items).astype(dtype)
        for block in range(2):
            spectrum = jnp.fft.rfft(same_history * x[:, None].astype(jnp.float32), n=2 * max_len, axis=2)
            spectrum *= jnp.fft.rfft(self.table(f"filter{block}", max_len), n=2 * max_len, axis=0)
            filtered = jnp.einsum("riid->rid", jnp.fft.irfft(spectrum, axis=2)[:, :, :max_len]).astype(dtype)
            x = nn.LayerNorm(dtype=dtype)(x + nn.Dense(self.dim, dtype=dtype)(nn.gelu(filtered)))
        return x


def create_model(compute_query, **attributes):
    """Returns a model whose query is `compute_query(model, batch, item_vectors, train)`."""

    @nn.compact
    def query(self, batch, train):
        result = compute_query(self, batch, self.embed(batch.items), train)
        return result if isinstance(result, Query) else Query(result)

    return type("Custom", (jaxrec.Model,), {"query": query, **attributes})(dim=8)


def validate(model, max_len=12, is_causal=True):
    validate_model(ModelProbe(model.clone(sizes=DatasetDimensions(items=40, days=30, max_len=max_len))), is_causal)


def get_error_message(model, max_len=12):
    with pytest.raises(jaxrec.JaxrecError) as error:
        validate(model, max_len)
    return str(error.value)


def get_violated_rules(model, max_len=12):
    message = get_error_message(model, max_len)
    return [rule for rule in (ROWS, USERS, LATER) if rule in message]


def average_with_future(batch, values):
    return average_history(batch, values, causal=False)


def encode_time(values):
    return jnp.log1p(jnp.abs(values.astype(jnp.float32)))[..., None]


def test_training_rejects_fmlp_rec_and_names_both_rules(tmp_path):
    with pytest.raises(jaxrec.JaxrecError, match=f"FMLPRec leaks.*{USERS}.*jaxrec.visible.*{LATER}.*causal=True"):
        jaxrec.train(create_config(FMLPRec()), tmp_path, create_interactions())
    assert {path.name for path in tmp_path.iterdir()} <= {".lock"}


def test_training_rejects_user_mixing_with_one_user_per_row(tmp_path):
    model = create_model(lambda model, batch, x, train: jnp.cumsum(x, axis=1))
    with pytest.raises(jaxrec.JaxrecError, match=USERS):
        jaxrec.train(create_config(model, train__users_per_row=1), tmp_path, create_interactions())


def test_training_checks_a_subclass_of_a_built_in_model(tmp_path):
    class Pooled(SASRec):
        def encode(self, batch, train):
            return average_with_future(batch, super().encode(batch, train))

    with pytest.raises(jaxrec.JaxrecError, match=LATER):
        jaxrec.train(create_config(Pooled(blocks=0)), tmp_path, create_interactions())


def test_training_does_not_probe_a_built_in_model(tmp_path, monkeypatch):
    monkeypatch.delattr(ModelProbe, "__init__")
    jaxrec.train(create_config(BUILT_IN_MODELS["Popularity"]()), tmp_path, create_interactions())
    assert not (tmp_path / "model_probe.json").exists()


@pytest.mark.parametrize("name", mark_slow_except(sorted(BUILT_IN_MODELS.keys() - {"ContentNeighbours"}), "SASRec"))
def test_built_in_model_passes_without_a_warning(name, capsys):
    validate(BUILT_IN_MODELS[name](dim=8))
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize("max_len", [2, 13])
@pytest.mark.parametrize(
    ("compute_query", "expected"),
    [
        (lambda model, batch, x, train: x - x.mean(axis=0), ROWS),
        (lambda model, batch, x, train: jnp.cumsum(x, axis=1), USERS),
        (lambda model, batch, x, train: average_with_future(batch, x), LATER),
    ],
    ids=["rows", "users", "later"],
)
def test_error_names_only_the_violated_rule(compute_query, expected, max_len):
    assert get_violated_rules(create_model(compute_query), max_len) == [expected]


def test_reading_only_the_next_item_is_rejected():
    def compute_query(model, batch, x, train):
        return jnp.roll(x, -1, axis=1) * (batch.positions < model.sizes.max_len - 1)[..., None]

    assert get_violated_rules(create_model(compute_query)) == [LATER]


@pytest.mark.parametrize("field", ["days", "calendar", "seconds", "next_seconds"])
def test_reading_later_timestamps_is_rejected(field):
    model = create_model(lambda model, batch, x, train: average_with_future(batch, encode_time(getattr(batch, field))))
    assert get_violated_rules(model) == [LATER]


@pytest.mark.parametrize("field", ["days", "calendar", "seconds", "next_seconds"])
def test_reading_timestamps_of_other_users_is_rejected(field):
    model = create_model(lambda model, batch, x, train: jnp.cumsum(encode_time(getattr(batch, field)), axis=1))
    assert get_violated_rules(model) == [USERS]


def test_reading_the_time_of_the_next_event_is_accepted():
    validate(create_model(lambda model, batch, x, train: x * encode_time(batch.next_seconds - batch.seconds)))


@pytest.mark.parametrize("leaking_mode", [False, True])
def test_leak_in_one_mode_is_rejected(leaking_mode):
    model = create_model(lambda model, batch, x, train: average_history(batch, x, causal=train != leaking_mode))
    assert f"train={leaking_mode}: hidden" in get_error_message(model)


def test_leak_behind_a_zero_initialized_gate_is_rejected():
    def compute_query(model, batch, x, train):
        return x + model.param("gate", nn.initializers.zeros, ()) * average_with_future(batch, x)

    assert get_violated_rules(create_model(compute_query)) == [LATER]


def test_leak_behind_the_logarithm_of_a_parameter_is_rejected():
    model = create_model(lambda model, batch, x, train: average_with_future(batch, jnp.log(x)))
    assert get_violated_rules(model) == [LATER]


@pytest.mark.parametrize("field", ["trend_weights", "pointers.items", "pointers.scores"])
def test_leak_in_any_query_field_is_rejected(field):
    def compute_query(model, batch, x, train):
        leaked = average_with_future(batch, x)[..., :1]
        if field == "trend_weights":
            return Query(x, trend_weights=leaked)
        if field == "pointers.scores":
            return Query(x, pointers=Pointers(batch.items[..., None], leaked))
        items = jnp.where(jaxrec.visible(batch, causal=False), batch.items[:, None, :], 0)
        return Query(x, pointers=Pointers(items, jnp.ones(items.shape)))

    assert f"train=False: {field}" in get_error_message(create_model(compute_query))


def test_masked_model_may_read_later_positions():
    validate(create_model(lambda model, batch, x, train: average_with_future(batch, x), masked=True))


def test_causality_error_offers_the_last_item_task():
    model = create_model(lambda model, batch, x, train: average_with_future(batch, x))
    assert "--config.train.task=last_item" in get_error_message(model)


def test_non_causal_task_accepts_reading_later_positions():
    validate(create_model(lambda model, batch, x, train: average_with_future(batch, x)), is_causal=False)


def test_non_causal_task_rejects_mixing_users():
    with pytest.raises(jaxrec.JaxrecError, match=USERS):
        validate(create_model(lambda model, batch, x, train: jnp.cumsum(x, axis=1)), is_causal=False)


def test_masked_model_must_not_mix_users():
    model = create_model(lambda model, batch, x, train: x + x.mean(axis=1, keepdims=True), masked=True)
    assert get_violated_rules(model) == [USERS]


@pytest.mark.parametrize(
    "fields", mark_slow_except([{}, {"dtype": "bfloat16"}, {"always_bfloat16": True}], {}), ids=str
)
def test_rounding_errors_of_a_causal_fft_are_accepted(fields, capsys):
    validate(CausalConvolution(dim=32, **fields), max_len=50)
    assert capsys.readouterr().err == ""


def test_leak_in_bfloat16_is_rejected():
    model = create_model(lambda model, batch, x, train: average_with_future(batch, x.astype(jnp.bfloat16)))
    assert get_violated_rules(model) == [LATER]


def test_dependence_on_the_row_offset_gives_a_warning(capsys):
    validate(create_model(lambda model, batch, x, train: x + model.table("position_table", model.sizes.max_len)))
    assert "Use batch.positions" in capsys.readouterr().err


def test_batch_statistics_are_rejected():
    model = create_model(lambda model, batch, x, train: nn.BatchNorm(use_running_average=not train)(x))
    assert "collection 'batch_stats'" in get_error_message(model)


@pytest.mark.parametrize(
    ("collection", "shape", "expected"),
    [("aux_loss", (), "collection 'aux_loss'"), ("losses", (3,), "must be a scalar")],
)
def test_unusable_sown_value_is_rejected(collection, shape, expected):
    class Sowing(MeanModel):
        def encode(self, batch, train):
            if train:
                self.sow(collection, "penalty", jnp.ones(shape))
            return super().encode(batch, train)

    assert expected in get_error_message(Sowing())


def test_parameter_that_exists_only_in_training_is_rejected():
    model = create_model(lambda model, batch, x, train: nn.Dense(model.dim)(x) if train else x)
    assert "create all of them in both modes" in get_error_message(model)
