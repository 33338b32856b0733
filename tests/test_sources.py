import gzip
import http.server
import io
import pickle
import socket
import subprocess
import sys
import threading
import zipfile
from dataclasses import replace

import numpy as np
import polars as pl
import pytest
import tensorflow_datasets as tfds
from builders import create_interactions, get_item_ids, load_with_config, split_with_config

import jaxrec
from jaxrec.common.errors import JaxrecError
from jaxrec.config.data import create_splitter
from jaxrec.config.files import BUILT_IN_CONFIG_DIRECTORY
from jaxrec.data.options import DataConfig
from jaxrec.data.time_encoding import DAY_US
from jaxrec.datasets.downloads import compute_git_blob_id, compute_sha256
from jaxrec.datasets.loading import open_source
from jaxrec.datasets.named_datasets import NAMED_DATASETS, match_named_dataset
from jaxrec.datasets.sources import AMAZON_PATH_TEMPLATES, SOURCES, find_source
from jaxrec.evaluation.examples import EvaluationExamples
from jaxrec.evaluation.ranking import rank_by_counts
from jaxrec.workflows.datasets import load_run_dataset

LINES = b"1 a\n1 b\n1 c\n1 d\n1 e\n2 b\n2 f\n"
PICKLE = pickle.dumps(
    {"train": {1: [1, 2, 3], 2: [2]}, "val": {1: [4], 2: [6]}, "test": {1: [5], 2: []}}
    | {"train_abstime": {1: [1, 1, 2], 2: [4]}, "val_abstime": {1: [3], 2: [5]}, "test_abstime": {1: [9], 2: []}}
    | {"umap": {"1": 1, np.int64(2): 2}, "smap": {item: index for index, item in enumerate("abcdef", 1)}}
)


@pytest.fixture
def data_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "tfds"))
    monkeypatch.delenv("JAXREC_RAW_DIR", raising=False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    resolve_host = socket.getaddrinfo

    def resolve_loopback_only(host, *args, **kwargs):
        if host != "127.0.0.1":
            pytest.fail(f"The test tried to resolve {host}.")
        return resolve_host(host, *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", resolve_loopback_only)
    return tmp_path / "tfds"


@pytest.fixture
def serve_source(data_directory, tmp_path, monkeypatch):
    """Points a source at a loopback server, which responds once with the first `sent_size` bytes of the content."""
    responses = {}

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            content, sent_size, has_length = responses.pop(self.path)
            self.send_response(200)
            if has_length:
                self.send_header("Content-Length", len(content))
            self.end_headers()
            self.wfile.write(content[:sent_size])

    def serve_source(name, content, sent_size=None, has_length=True):
        (tmp_path / "served").write_bytes(content)
        responses[f"/{name}"] = content, sent_size, has_length
        url = f"http://127.0.0.1:{server.server_port}/{name}"
        source = find_source(name)
        digest = source.digest and (compute_sha256 if source.archive_member else compute_git_blob_id)(
            tmp_path / "served"
        )
        monkeypatch.setitem(SOURCES, name, replace(source, url=url, digest=digest))

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield serve_source
        server.shutdown()


@pytest.mark.parametrize("name", [name for name in SOURCES if not name.startswith(("movielens", "steam_"))])
def test_paper_source_is_downloaded_once_and_built(serve_source, name):
    serve_source(name, LINES if name.startswith("sasrec") else PICKLE)
    config = jaxrec.get_config(name).data
    dataset = load_with_config(config)
    assert get_item_ids(dataset, dataset.events) == {"1": list("abcde"), "2": list("bf")}
    assert load_with_config(config).fingerprint == dataset.fingerprint
    if dataset.metadata.has_times:
        first_day = np.datetime64(int(dataset.events.timestamps_us.min() // DAY_US), "D")
        assert str(first_day) == ("2014-01-01" if name == "steam" else "2011-01-01")


def create_raw_file(source, events):
    """Formats (user, item, seconds) rows as the source's publisher does."""
    templates = {
        "ratings_": "{u},{i},5.0,{t}",
        "_5.json": '{{"reviewerID": "{u}", "asin": "{i}", "unixReviewTime": {t}}}',
        ".csv.gz": "{u},{i},5.0,{t}000",
        ".csv": "{i},{u},5.0,{t}",
        "steam": "{{u'username': u'{u}', u'product_id': u'{i}', u'date': u'{d}'}}",
        "100k": "{u}\t{i}\t5\t{t}",
        "1m": "{u}::{i}::5::{t}",
        "20m": "{u},{i},5.0,{t}",
    }
    kind = next(kind for kind in templates if kind in source.relative_path)
    header = {".csv.gz": "user_id,parent_asin,rating,timestamp\n", "20m": "userId,movieId,rating,timestamp\n"}
    rows = (templates[kind].format(u=u, i=i, t=t, d=np.datetime64(t, "s").astype("M8[D]")) + "\n" for u, i, t in events)
    content = (header.get(kind, "") + "".join(rows)).encode()
    if source.archive_member:
        with zipfile.ZipFile(archive := io.BytesIO(), "w") as files:
            files.writestr(source.archive_member, content)
        return archive.getvalue()
    return gzip.compress(content) if source.relative_path.endswith(".gz") else content


EVENTS = [("1", item, 1_400_000_000 + 86_400 * day) for day, item in enumerate("abcde")] + [("2", "f", 1_300_000_000)]
RAW_SOURCE_NAMES = [
    *(f"{edition}_Video_Games" for edition in AMAZON_PATH_TEMPLATES),
    "steam_reviews",
    *(name for name in SOURCES if "movielens" in name),
]


@pytest.mark.parametrize("name", RAW_SOURCE_NAMES)
def test_raw_source_is_downloaded_once_and_its_columns_are_identified(serve_source, name):
    serve_source(name, create_raw_file(find_source(name), EVENTS[::-1]))
    config = DataConfig(source=name, split="leave_one_out")
    for _ in range(2):
        dataset = split_with_config(open_source(config)[1](), config)
        assert get_item_ids(dataset, dataset.events) == {"1": list("abcde"), "2": ["f"]}
        assert dataset.events.timestamps_us.min() // DAY_US == 1_300_000_000 // 86_400


def test_amazon_source_url_contains_the_category():
    assert find_source("amazon2014_5core_Video_Games").url.endswith(
        "/amazon/categoryFiles/reviews_Video_Games_5.json.gz"
    )
    assert find_source("amazon2018_Books").url.endswith("/amazon_v2/categoryFilesSmall/Books.csv")


@pytest.mark.parametrize("name", ["amazon2014_../x", "amazon2014_", "amazon2015_Books"])
def test_invalid_source_name_is_rejected(name):
    with pytest.raises(JaxrecError, match="The sources are"):
        find_source(name)


def test_book_raw_applies_its_date_range_and_min_counts(serve_source):
    start = 1_293_840_000  # 2011-01-01
    events = [(user, item, start + 86_400 * item) for user in range(20) for item in range(-1, 30)]
    events += [("short", item, start) for item in range(29)] + [(0, "rare", start), (0, 5, 1_388_534_400)]
    config = jaxrec.get_config("book_raw").data
    serve_source(config.source, create_raw_file(find_source(config.source), events))
    assert load_with_config(config).summarize().items() >= {"users": 20, "items": 30, "events": 600}.items()


@pytest.mark.parametrize("has_length", [True, False])
@pytest.mark.parametrize("name", ["sasrec_games", "amazon2014_Beauty"])
def test_download_truncated_at_a_line_boundary_is_discarded(serve_source, data_directory, name, has_length):
    serve_source(name, LINES, sent_size=12, has_length=has_length)
    with pytest.raises(JaxrecError, match="download"):
        load_with_config(DataConfig(source=name))
    assert not [path for path in data_directory.rglob("*") if path.is_file()]


def test_downloaded_web_page_is_discarded(serve_source, data_directory):
    serve_source("steam_reviews", b"<html>Sign in</html>\n")
    with pytest.raises(JaxrecError, match="web page"):
        load_with_config(DataConfig(source="steam_reviews"))
    assert not [path for path in data_directory.rglob("*") if path.is_file()]


def test_connection_error_names_the_url_and_the_destination(data_directory, tmp_path, monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}/dataset.pkl"
        monkeypatch.setitem(SOURCES, "book", replace(SOURCES["book"], url=url))
        monkeypatch.setenv("JAXREC_RAW_DIR", str(tmp_path / "raw"))
        with pytest.raises(JaxrecError, match=f"Fetch {url} and save it as {tmp_path}/raw/temproxrec/book.pkl"):
            load_with_config(DataConfig(source="book"))
    assert not (tmp_path / "raw").exists()


def test_digest_mismatch_is_rejected_unless_data_path_is_set(data_directory, tmp_path, monkeypatch, cli):
    (path := tmp_path / "sasrec" / "Video.txt").parent.mkdir()
    path.write_bytes(LINES)
    monkeypatch.setenv("JAXREC_RAW_DIR", str(tmp_path))
    status, _, errors = cli("--config", "sasrec_games", "--workdir", tmp_path / "run")
    assert status == 1 and errors.count("\n") == 1 and "digest" in errors and not (tmp_path / "run").exists()
    assert load_with_config(DataConfig(source="sasrec_games", path=str(path))).item_count == 6


@pytest.mark.parametrize("is_cached", [False, True])
def test_builder_from_directory_reads_the_requested_records_of_a_log(data_directory, tmp_path, monkeypatch, is_cached):
    (tmp_path / "log.txt").write_bytes(LINES)
    config = DataConfig(path=str(tmp_path / "log.txt"), max_len=4)
    if is_cached:
        assert load_with_config(config).metadata.build is None and not list_builds(data_directory)
    monkeypatch.setenv("JAXREC_TFDS_RECORDS", "1")
    builder = tfds.builder_from_directory(data_directory / load_with_config(config).metadata.build)
    names = ["-", *builder.info.metadata["item_ids"]]

    def read_records(split):
        return {
            builder.info.metadata["user_ids"][record["user"]]: (
                *("".join(names[item] for item in record[field]) for field in ("earlier_items", "items")),
                record["split_events"],
            )
            for record in builder.as_data_source(split)
        }

    assert read_records("train") == {"1": ("", "-abc", 3), "2": ("", "--bf", 2)}
    assert (read_records("validation"), read_records("test")) == ({"1": ("", "abcd", 1)}, {"1": ("a", "bcde", 1)})
    assert "tensorflow" not in sys.modules


def test_log_is_the_same_when_read_cached_and_decoded_from_records(data_directory, tmp_path, monkeypatch):
    events = create_interactions().with_row_index("position").with_columns(price=pl.col("position") / 4)
    events.write_csv(path := tmp_path / "log.csv")
    config = DataConfig(path=str(path), order_column="position", extra_columns=("price",))

    def describe_dataset(dataset):
        events = dataset.events
        arrays = [events.item_indices, events.timestamps_us, events.start_offsets, events.columns["price"]]
        arrays += [dataset.split_lengths, dataset.basket_starts]
        ids = [(ids.name, ids.dtype, ids.to_list()) for ids in (dataset.user_ids, dataset.item_ids)]
        return [(array.dtype, array.tolist()) for array in arrays], ids, replace(dataset.metadata, build=None)

    expected = describe_dataset(load_with_config(config))
    with monkeypatch.context() as patch:
        patch.setattr("jaxrec.datasets.loading.read_interaction_files", None)
        assert describe_dataset(load_with_config(config)) == expected
    monkeypatch.setenv("JAXREC_TFDS_RECORDS", "1")
    assert describe_dataset(load_with_config(config)) == expected


def test_invalid_records_variable_is_rejected(data_directory, interactions_csv, monkeypatch):
    monkeypatch.setenv("JAXREC_TFDS_RECORDS", "yes")
    with pytest.raises(JaxrecError, match="JAXREC_TFDS_RECORDS must be 0 or 1"):
        load_with_config(DataConfig(path=str(interactions_csv)))


def test_corrupt_build_is_rejected_and_edited_file_is_rebuilt(data_directory, tmp_path):
    config = DataConfig(path=str(path := tmp_path / "log.txt"))
    path.write_bytes(LINES)
    before = load_with_config(config)
    next(data_directory.rglob("events.parquet")).write_bytes(b"PAR1")
    with pytest.raises(JaxrecError, match="corrupt"):
        load_with_config(config)
    path.write_bytes(LINES.replace(b"f", b"g"))
    assert load_with_config(config).fingerprint != before.fingerprint


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("video", (12_787, 5_846, 107_940)),
        ("steam", (16_181, 7_451, 289_826)),
        ("sasrec_games", (31_013, 23_715, 287_107)),
    ],
)
def test_paper_files_have_their_published_sizes(raw_dir, name, sizes):
    statistics = jaxrec.audit(jaxrec.get_config(name))["figures"]
    assert (statistics["users"], statistics["items"], statistics["events"]) == sizes
    if name == "steam":
        assert statistics["duplicates"] == 25_429
        assert statistics["splits"]["leave_one_out"]["same_as_previous"] == pytest.approx(0.123, abs=0.0005)


def test_beauty_raw_has_the_size_of_the_paper_file(raw_dir):
    config = jaxrec.get_config("beauty_raw", {"data.path": raw_dir / "logs" / "beauty-5core.csv"})
    statistics = jaxrec.audit(config)["figures"]
    assert (statistics["users"], statistics["items"], statistics["events"]) == (20_508, 11_382, 179_580)


def test_popularity_metrics_on_sasrec_games_match_the_paper(raw_dir):
    config = jaxrec.get_config("sasrec_games")
    dataset = split_with_config(open_source(config.data)[1](), config.data)
    examples = EvaluationExamples(dataset, "test", config.eval)
    sampled = examples.group_ranks(rank_by_counts(dataset.train.count_events_by_item(dataset.item_count), examples))[
        "sampled"
    ].compute_means()
    assert (sampled["hr@10"], sampled["ndcg@10"]) == pytest.approx((0.4724, 0.2779), abs=0.01)


def test_interrupted_records_are_replaced_and_leave_no_temporary_files(data_directory, tmp_path, monkeypatch):
    monkeypatch.setenv("JAXREC_TFDS_RECORDS", "1")
    (path := tmp_path / "log.txt").write_text("u a b c d\nv a b e\n")
    records_directory = data_directory / load_with_config(config := DataConfig(path=str(path))).metadata.build
    expected_files = sorted(records_directory.iterdir())
    (records_directory / "dataset_info.json").rename(records_directory / ".partial-00000000-dataset_info.json")
    (temporary_directory := tmp_path / "temporary_directory").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(temporary_directory))
    load_with_config(config)
    assert sorted(records_directory.iterdir()) == expected_files
    assert not any(temporary_directory.iterdir())


def list_builds(data_directory):
    return [path.relative_to(data_directory).as_posix() for path in data_directory.glob("jaxrec/*/1.0.0")]


@pytest.mark.parametrize("name", sorted({path.stem for path in BUILT_IN_CONFIG_DIRECTORY.glob("*.py")} - {"log"}))
def test_shipped_config_has_the_options_of_its_named_dataset(name):
    config = jaxrec.get_config(name)
    named_dataset = match_named_dataset(config.data, create_splitter(config))
    assert named_dataset.name == name
    assert named_dataset.data_config.max_len == config.data.max_len


def test_builder_configs_have_citations_and_homepages_before_any_download(data_directory):
    for name in *NAMED_DATASETS, "amazon2023_5core_Books":
        builder = tfds.builder(f"jaxrec/{name}")
        assert builder.builder_config.name == name
        assert builder.info.citation.startswith("@")
        assert name == "demo" or "tensorflow.org" not in builder.info.homepage
    assert not data_directory.exists()


def test_data_source_downloads_and_builds_a_named_dataset(serve_source):
    serve_source("steam", PICKLE)
    for _ in range(2):
        source = tfds.data_source("jaxrec/steam", split="test")
        (record,), item_ids = source, source.dataset_info.metadata["item_ids"]
        assert record["items"].shape == (50,)
        assert [item_ids[index - 1] for index in record["items"][-5:]] == list("abcde")


def test_data_source_can_be_pickled(serve_source):
    serve_source("steam", PICKLE)
    source = tfds.data_source("jaxrec/steam", split="test", builder_kwargs={"max_len": 3})
    assert pickle.loads(pickle.dumps(source))[0]["items"].shape == (3,)


@pytest.mark.parametrize("trains_first", [True, False])
def test_training_and_tfds_share_one_build_for_any_max_len(serve_source, data_directory, trains_first):
    serve_source("steam", PICKLE)
    config = jaxrec.get_config("steam", {"data.max_len": 3})
    if trains_first:
        load_run_dataset(config)
    assert tfds.data_source("jaxrec/steam", split="test")[0]["items"].shape == (50,)
    dataset = load_run_dataset(config)
    assert get_item_ids(dataset, dataset.events) == {"1": list("abcde"), "2": list("bf")}
    assert dataset.metadata.builder_config == "jaxrec/steam"
    assert list_builds(data_directory) == [dataset.metadata.build]
    assert len(tfds.builder_from_directory(data_directory / dataset.metadata.build).as_data_source("train")) == 2


def test_nonstandard_options_use_a_separate_build(serve_source):
    serve_source("steam", PICKLE)
    standard = load_run_dataset(jaxrec.get_config("steam")).metadata
    filtered = load_run_dataset(jaxrec.get_config("steam", {"data.min_user_events": 2})).metadata
    assert filtered.builder_config is None
    assert filtered.build != standard.build


def test_amazon_category_is_rebuilt_when_its_file_changes(data_directory, tmp_path, monkeypatch):
    name = "amazon2014_Toys"
    monkeypatch.setenv("JAXREC_RAW_DIR", str(tmp_path))
    (path := tmp_path / find_source(name).relative_path).parent.mkdir()
    for user_count in 2, 3:
        events = [(user, item, 1_400_000_000 + 86_400 * item) for user in range(user_count) for item in range(10)]
        path.write_bytes(create_raw_file(find_source(name), events))
        assert len(tfds.data_source(f"jaxrec/{name}", split="test")) == user_count
    metadata = load_run_dataset(jaxrec.get_config("log", {"data.source": name})).metadata
    assert metadata.builder_config == f"jaxrec/{name}"
    assert len(list_builds(data_directory)) == 2


def test_builder_is_registered_when_tfds_is_imported_after_jaxrec():
    program = (
        "import sys, jaxrec.datasets.loading\n"
        "assert 'tensorflow_datasets' not in sys.modules\n"
        "import tensorflow_datasets as tfds\n"
        "assert 'jaxrec.datasets.builder' in sys.modules\n"
        "assert 'steam' in tfds.builder_cls('jaxrec').builder_configs\n"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
