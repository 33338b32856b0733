"""The run directory: its files, resuming, early stopping and invalid commands."""

import json
import shutil
import signal

import jax
import pytest
from builders import assert_same_run, create_tiny_config, create_tiny_flags

import jaxrec
from jaxrec.evaluation.metrics import BasketRanks
from jaxrec.storage.run_directory import RunDirectory
from jaxrec.storage.training_callbacks import CheckpointCallback
from jaxrec.training import loop
from jaxrec.training.callbacks import EarlyStoppingCallback
from jaxrec.training.history import SelectionCriterion, TrainingHistory
from jaxrec.workflows.train import open_run

pytestmark = pytest.mark.xdist_group("sasrec_softmax")

OPTIONS = {"train__epochs": 4, "data__split": "leave_one_out"}
CRITERION = SelectionCriterion("full", "ndcg@10")


@pytest.fixture(scope="module")
def config(interactions_csv):
    return create_tiny_config("sasrec_softmax", data__path=str(interactions_csv), **OPTIONS)


@pytest.fixture(scope="module")
def flags(interactions_csv):
    return create_tiny_flags("sasrec_softmax", interactions_csv, **OPTIONS)


@pytest.fixture(scope="module")
def original_run(config, tmp_path_factory):
    run_path = tmp_path_factory.mktemp("run")
    jaxrec.train(config, run_path)
    return run_path


@pytest.fixture
def copied_run(original_run, tmp_path):
    return shutil.copytree(original_run, tmp_path / "moved")


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file() and path.name != ".lock"}


def create_history(*scores):
    epochs = [{"epoch": number, "step": 200 * number} for number in range(1, len(scores) + 1)]
    for epoch, score in zip(epochs, scores, strict=True):
        if score is not None:
            epoch["validation"] = {"full": {"ndcg@10": score}}
    return TrainingHistory(epochs)


def test_metrics_match_the_stored_ids_and_ranks(original_run):
    run_directory = RunDirectory.open(original_run)
    metrics = run_directory.read_json("metrics.json")
    assert metrics["data"]["users"] == metrics["test"]["users"] == len(run_directory.read_table("users.parquet")) == 300
    assert metrics["data"]["items"] == len(run_directory.read_table("items.parquet"))
    for split in "validation", "test":
        for protocol in "full", "sampled":
            expected = BasketRanks.from_table(run_directory.read_rank_table(split), protocol).compute_means()
            assert expected.items() <= metrics[split][protocol].items()
    assert {"hr@1", "recall@5", "ndcg@10", "mrr@20"} <= metrics["test"]["full"].keys()
    assert all(sum(part["targets"] for part in parts.values()) == 300 for parts in metrics["test"]["slices"].values())


def test_best_and_latest_checkpoints_are_kept(original_run):
    metrics, history = (RunDirectory(original_run).read_json(name) for name in ("metrics.json", "history.json"))
    best_epoch = max(history, key=CRITERION.get_score)
    assert metrics["best_epoch"] == best_epoch["epoch"]
    assert best_epoch["validation"]["full"].items() <= metrics["validation"]["full"].items()
    steps = {int(path.name) for path in (original_run / "checkpoints").iterdir()}
    assert steps == {best_epoch["step"], history[-1]["step"]}


def test_run_records_versions_timings_and_tensorboard_events(original_run):
    run_directory = RunDirectory(original_run)
    assert run_directory.read_json("config.json")["versions"]["jax"] == jax.__version__
    assert b"validation_full/ndcg_at_10" in next((original_run / "tensorboard").iterdir()).read_bytes()
    assert all(run_directory.read_json("metrics.json")["timing"][name] > 0 for name in ("epoch_s", "train_s", "eval_s"))


def test_popularity_baseline_equals_the_popularity_recipe(original_run, interactions_csv, tmp_path):
    expected = jaxrec.train(create_tiny_config("popularity", data__path=str(interactions_csv), **OPTIONS), tmp_path)
    baseline = RunDirectory(original_run).read_json("metrics.json")["test"]["popularity"]["full"]
    assert "ndcg@10" in baseline
    assert baseline == pytest.approx({name: expected["test"]["full"][name] for name in baseline})


@pytest.mark.slow
def test_evaluate_in_a_new_process_repeats_the_results_and_writes_nothing(copied_run, spawn):
    files_before, expected = read_files(copied_run), RunDirectory(copied_run).read_json("metrics.json")
    output, errors = spawn("evaluate", "--workdir", copied_run, "--json").communicate()
    assert json.loads(output) | {"timing": None} == expected | {"timing": None}
    assert errors == ""
    assert read_files(copied_run) == files_before


def test_finished_run_prints_its_results_again(copied_run, flags, cli):
    files_before = read_files(copied_run)
    status, output, _ = cli(*flags, "--workdir", copied_run)
    assert status == 0
    assert all(text in output for text in ["300 users", "full catalog", "popularity baseline", "95%"])
    assert read_files(copied_run) == files_before


@pytest.mark.parametrize(
    ("flag", "message"),
    [("--config.model.dim=8", "model.dim was 16 and is now 8"), ("--config.train.epochs=3", "was 4 and is now 3")],
)
def test_finished_run_rejects_another_config(copied_run, flags, cli, flag, message):
    files_before = read_files(copied_run)
    status, _, errors = cli(*flags, "--workdir", copied_run, flag)
    assert status == 1
    assert message in errors
    assert read_files(copied_run) == files_before


def test_more_epochs_resume_the_run_and_archive_its_results(config, original_run, tmp_path):
    earlier_results = jaxrec.train(config.override({"train.epochs": 2}), tmp_path)
    jaxrec.train(config, tmp_path)
    assert_same_run(tmp_path, original_run)
    assert jaxrec.evaluate(tmp_path / "earlier" / "epochs=2")["test"] == earlier_results["test"]


def test_more_epochs_are_rejected_under_a_decaying_schedule(config, copied_run):
    run_directory = RunDirectory(copied_run)
    saved_config = run_directory.read_json("config.json")
    saved_config["settings"]["train.schedule"] = "cosine"
    run_directory.write_json("config.json", saved_config)
    with pytest.raises(jaxrec.JaxrecError, match="schedule that spans train.epochs=4"):
        jaxrec.train(config.override({"train.schedule": "cosine", "train.epochs": 5}), copied_run)


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_signal_within_an_epoch_resumes_bit_for_bit(signal_number, flags, original_run, tmp_path, cli, monkeypatch):
    on_steps_end = CheckpointCallback.on_steps_end

    def raise_signal_in_second_epoch(self, context):
        on_steps_end(self, context)
        if context.step == context.steps_per_epoch + 2:
            signal.raise_signal(signal_number)

    monkeypatch.setattr(loop, "SYNC_INTERVAL_S", 0)
    monkeypatch.setattr(CheckpointCallback, "on_steps_end", raise_signal_in_second_epoch)
    status, _, errors = cli(*flags, "--workdir", tmp_path)
    assert status == 130
    assert "Run the same command again" in errors
    assert "hasn't finished" in cli("evaluate", "--workdir", tmp_path)[2]
    assert "Epochs finished: 1." in cli(*flags, "--workdir", tmp_path)[2]
    assert_same_run(tmp_path, original_run)


@pytest.mark.parametrize(("higher_is_better", "expected"), [(True, 2), (False, 1)])
def test_best_epoch_is_the_earliest_with_the_best_score(higher_is_better, expected):
    criterion = SelectionCriterion("full", "ndcg@10", higher_is_better)
    assert criterion.find_best_epoch(create_history(0.1, 0.3, 0.3, 0.1))["epoch"] == expected


@pytest.mark.parametrize(
    ("epoch_count", "scores", "expected"),
    [
        (2, [0.1, 0.3, 0.3, 0.2], True),
        (2, [0.1, 0.3, 0.2], False),
        (2, [0.3, None, None], False),
        (1, [0.3, 0.2], False),
        (1, [0.3, 0.2, 0.2], True),
    ],
)
def test_early_stopping_counts_epochs_and_steps_since_the_best_validation(epoch_count, scores, expected):
    assert (
        EarlyStoppingCallback(CRITERION, epoch_count, step_count=400).should_stop(create_history(*scores)) == expected
    )


def test_early_stopping_tests_the_best_checkpoint(config, tmp_path):
    results = jaxrec.train(config.override({"train.epochs": 200, "train.patience": 1}), tmp_path)
    history = RunDirectory(tmp_path).read_json("history.json")
    assert len(history) == results["best_epoch"] + 1 < 200
    best_metrics = history[-2]["validation"]["full"]
    assert best_metrics == pytest.approx({name: results["validation"]["full"][name] for name in best_metrics}, rel=1e-9)


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--config.train.epoch=5", "no config field train.epoch. Did you mean train.epochs?"),
        ("--config.train.epochs=five", "train.epochs can't be 'five'"),
        ("--config.train.learning_rate=nan", "train.learning_rate can't be"),
        ("--config.model.dropout=1.5", "model.dropout can't be '1.5'"),
        ("--config.model.heads=3", "multiple of model.heads"),
        ("--config.data.split=random", "'leave_one_out', 'time'"),
        ("--config.train.sparse_updates=true", "needs a sampled loss"),
        ("--config.loss.weight=0", "no other loss"),
        ("--config.data.path=missing.csv", "no file at"),
        ("--config.data.path=none", "No log was given"),
        ("--config.seed", "needs a value"),
        ("--config=stem", "no config file stem"),
        ("--config=log:sasre", "no recipe 'sasre'"),
        ("--epochs=5", "Unrecognized arguments"),
    ],
)
def test_invalid_flag_prints_one_line_and_creates_no_directory(flags, flag, message, cli, tmp_path):
    status, output, errors = cli("--workdir", tmp_path / "run", *flags, flag)
    assert (status, output, errors.count("\n")) == (1, "", 1)
    assert message in errors
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(("recipe", "weight"), [("temproxrec", 0), ("sasrec", 0.1)])
def test_model_or_loss_that_needs_times_rejects_data_without_them(recipe, weight, cli, tmp_path):
    (tmp_path / "log.txt").write_text("1 a b c d\n2 b c d\n")
    flags = create_tiny_flags(recipe, tmp_path / "log.txt", contrastive__weight=weight)
    status, _, errors = cli(*flags, "--workdir", tmp_path / "run")
    assert (status, errors.count("\n")) == (1, 1)
    assert "needs times" in errors


def test_directory_with_other_files_is_rejected(config, tmp_path):
    (tmp_path / "thesis.tex").write_text("text")
    with pytest.raises(jaxrec.JaxrecError, match="holds other files"):
        jaxrec.train(config, tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["thesis.tex"]


def test_locked_directory_is_rejected(config, tmp_path):
    with open_run(config, tmp_path), pytest.raises(jaxrec.JaxrecError, match="Another process"):
        jaxrec.train(config, tmp_path)


def test_divergence_names_the_learning_rate(config, tmp_path):
    with pytest.raises(jaxrec.JaxrecError, match="NaN or infinite.*learning_rate"):
        jaxrec.train(config.override({"train.learning_rate": 1e30, "model.blocks": 0}), tmp_path)


def test_truncated_checkpoint_is_reported_as_corrupt(copied_run):
    for path in (copied_run / "checkpoints").glob("*/params/**/d/*"):
        path.write_bytes(path.read_bytes()[:20])
    with pytest.raises(jaxrec.JaxrecError, match="checkpoint.*corrupt"):
        jaxrec.load(copied_run)


def test_newer_format_is_rejected(copied_run):
    run_directory = RunDirectory(copied_run)
    run_directory.write_json("config.json", run_directory.read_json("config.json") | {"format": 99})
    with pytest.raises(jaxrec.JaxrecError, match="newer jaxrec"):
        jaxrec.load(copied_run)


def test_list_shows_configs_recipes_and_field_descriptions(cli):
    output = cli("list", "--config", "steam")[1]
    assert all(text in output for text in ["sasrec_ml1m", "sasrec_softmax", "model.clip", "512", "Seeds the negatives"])
