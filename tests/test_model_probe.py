"""A run opens only with the model class and the code that it was trained with."""

import json
import shutil

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from builders import create_interactions
from custom_models import MeanModel, average_history, create_config

import jaxrec
from jaxrec import models
from jaxrec.models.base import DatasetDimensions
from jaxrec.models.probing import ModelProbe
from jaxrec.models.scores import Output
from jaxrec.storage.model_probe import PROBE_FILE, require_same_model, save_model_probe
from jaxrec.storage.run_directory import RunDirectory
from jaxrec.storage.saved_config import load_config, save_config

pytestmark = pytest.mark.xdist_group("model_probe")

SIZES = DatasetDimensions(items=40, days=30, max_len=12)


def define_model(
    activation=jnp.tanh, scale=1.0, item_scale=1.0, layer_name="output_layer", masked=False, dropout=0.1, penalty=0.01
):
    """Returns one version of the source code of a class that has the name of a built-in model."""

    class SASRec(jaxrec.Model):
        @nn.compact
        def encode(self, batch, train):
            hidden = activation(average_history(batch, self.embed(batch.items)))
            hidden = nn.Dropout(dropout, deterministic=not train)(hidden)
            self.sow("losses", "penalty", penalty * jnp.mean(hidden**2))
            return scale * nn.Dense(self.dim, name=layer_name)(hidden)

        def output(self):
            return Output(item_scale * self.item_table)

    SASRec.masked = masked
    return SASRec


def train(model_class, path, **overrides):
    return jaxrec.train(create_config(model_class(), **overrides), path, create_interactions())


@pytest.fixture(scope="module")
def trained_run(tmp_path_factory):
    path = tmp_path_factory.mktemp("custom") / "run"
    train(define_model(), path)
    return path


@pytest.fixture
def run_path(trained_run, tmp_path):
    return shutil.copytree(trained_run, tmp_path / "run")


@pytest.fixture
def format2_run_path(run_path):
    """The run without the probe and the class name prefix, as format 2 stored it."""
    (run_path / PROBE_FILE).unlink()
    run_directory = RunDirectory(run_path)
    run_directory.write_json("config.json", run_directory.read_json("config.json") | {"format": 2, "model": "SASRec"})
    return run_path


def test_unchanged_code_repeats_the_stored_metrics(run_path):
    expected = json.loads((run_path / "metrics.json").read_text())["test"]["full"]
    assert jaxrec.evaluate(run_path, model=define_model())["test"]["full"] == expected


@pytest.mark.parametrize(
    "open_run",
    [
        lambda path, model_class: train(model_class, path),
        lambda path, model_class: train(model_class, path, train__epochs=2),
        lambda path, model_class: jaxrec.evaluate(path, model=model_class),
        lambda path, model_class: jaxrec.load(path, model_class),
    ],
    ids=["train", "train more epochs", "evaluate", "load"],
)
def test_edited_code_is_rejected(run_path, open_run):
    with pytest.raises(jaxrec.JaxrecError, match=r"code of SASRec has changed.*'hidden'.*new --workdir"):
        open_run(run_path, define_model(activation=nn.relu))
    assert (run_path / "metrics.json").exists()


def test_edited_code_cannot_resume_from_a_checkpoint(run_path):
    for name in "chosen.json", "metrics.json":
        (run_path / name).unlink()
    with pytest.raises(jaxrec.JaxrecError, match="code of SASRec has changed"):
        train(define_model(activation=nn.relu), run_path)


@pytest.mark.slow
def test_edited_code_can_reuse_a_run_without_a_checkpoint(run_path):
    for name in "chosen.json", "metrics.json":
        (run_path / name).unlink()
    shutil.rmtree(run_path / "checkpoints")
    edited_class = define_model(activation=nn.relu)
    train(edited_class, run_path)
    assert type(jaxrec.load(run_path, edited_class).config.model) is edited_class


@pytest.mark.parametrize(
    ("edit", "expected"),
    [
        ({"scale": 1.01}, "output 'hidden'"),
        ({"item_scale": 2}, "output 'vectors'"),
        ({"layer_name": "head"}, r"parameter head/bias was absent and is now \[8\]"),
        ({"masked": True}, "masked was False and is now True"),
    ],
)
def test_error_names_what_changed(trained_run, edit, expected):
    with pytest.raises(jaxrec.JaxrecError, match=expected):
        jaxrec.load(trained_run, define_model(**edit))


@pytest.mark.parametrize(("edit", "expected"), [({"dropout": 0.3}, "hidden"), ({"penalty": 0.02}, "losses")])
def test_edit_of_training_code_is_rejected_by_train(run_path, edit, expected):
    with pytest.raises(jaxrec.JaxrecError, match=f"output '{expected}' for a fixed input with train=True"):
        train(define_model(**edit), run_path)


def test_edit_of_training_code_is_accepted_by_load(trained_run):
    jaxrec.load(trained_run, define_model(dropout=0.3, penalty=0.02))


def test_unchanged_code_is_accepted_with_another_random_stream(trained_run):
    with jax.threefry_partitionable(not jax.threefry_partitionable.value):
        require_same_model(RunDirectory(trained_run), define_model()(dim=8), include_training=True)


def test_unchanged_code_returns_the_stored_results(run_path):
    assert train(define_model(), run_path) == json.loads((run_path / "metrics.json").read_text())


def test_rounding_differences_are_accepted(trained_run):
    jaxrec.load(trained_run, define_model(scale=1 + 1e-4))


def test_tolerance_covers_rounding_in_an_ill_conditioned_model(tmp_path):
    def define_time_model(relative_error):
        class TimeModel(jaxrec.Model):
            @nn.compact
            def encode(self, batch, train):
                frequencies = self.param("frequencies", nn.initializers.ones, (self.dim,))
                return jnp.sin(batch.seconds[..., None] * frequencies * (1 + relative_error))

        return TimeModel(SIZES)

    save_model_probe(RunDirectory(tmp_path), ModelProbe(define_time_model(0)))
    require_same_model(RunDirectory(tmp_path), define_time_model(2**-23))


def test_corrupt_probe_file_is_named(run_path):
    (run_path / PROBE_FILE).write_text("{}")
    with pytest.raises(jaxrec.JaxrecError, match=f"{PROBE_FILE} is corrupt"):
        jaxrec.load(run_path, define_model())


def test_probe_inputs_and_parameters_are_stable():
    """Stored probes depend on these values."""
    probe = ModelProbe(MeanModel(SIZES, dim=4))
    assert [int(values.sum()) for values in probe.batch if values is not None] == [
        432,
        121,
        298,
        572,
        302,
        47112758,
        62312957,
    ]
    actual = probe.compute_outputs(probe.batch).per_position["hidden"][0, -1]
    np.testing.assert_allclose(actual, [0.46632, 0.35884, 0.28017, 0.97883], atol=1e-4)


@pytest.mark.parametrize("model_class", [None, models.SASRec])
def test_custom_class_does_not_load_as_the_built_in_of_its_name(trained_run, model_class):
    with pytest.raises(jaxrec.JaxrecError, match=r"custom\.SASRec\. Give the config file that defines it"):
        jaxrec.load(trained_run, model_class)


def test_built_in_model_does_not_resume_a_custom_class_of_its_name(run_path):
    with pytest.raises(jaxrec.JaxrecError, match=r"model was 'custom\.SASRec' and is now 'SASRec'"):
        train(models.SASRec, run_path)


def test_custom_class_does_not_load_a_built_in_run_of_its_name(tmp_path):
    save_config(RunDirectory(tmp_path), create_config(models.SASRec()))
    with pytest.raises(jaxrec.JaxrecError, match="trained with the built-in model SASRec"):
        load_config(RunDirectory(tmp_path), define_model())


def test_format2_run_loads_with_its_custom_class(format2_run_path):
    model_class = define_model()
    assert type(jaxrec.load(format2_run_path, model_class).config.model) is model_class


def test_finished_format2_run_is_not_probed(format2_run_path):
    train(define_model(), format2_run_path)
    assert not (format2_run_path / PROBE_FILE).exists()


def test_format2_run_gets_a_probe_when_training_continues(format2_run_path):
    train(define_model(), format2_run_path, train__epochs=2)
    with pytest.raises(jaxrec.JaxrecError, match="code of SASRec has changed"):
        jaxrec.load(format2_run_path, define_model(activation=nn.relu))
