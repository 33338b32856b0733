"""The manual's commands and examples, as they are written, with small data and small models."""

import re
import runpy
import shlex
from pathlib import Path

import polars as pl
import pytest
from builders import TINY, create_interactions, mark_slow_except

import jaxrec
from jaxrec.cli.parser import parse_arguments
from jaxrec.config.files import BUILT_IN_CONFIG_DIRECTORY, load_config_function
from jaxrec.config.recipes import create_config
from jaxrec.workflows.sweep import iterate_jobs

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/**/*.md"))]
RESULT_PAGES = ("results.md", "tempo.md", "performance.md")  # their commands train for hours, so they are only parsed


def list_code_blocks(page):
    return re.findall(r"```(bash|python)\n(.*?)```", page.read_text(), re.DOTALL)


def list_commands(block):
    for line in block.replace("\\\n", " ").splitlines():
        if match := re.search(r"(?:^jaxrec|uv run jaxrec|-m jaxrec\.main) (.*)", line):
            yield shlex.split(match[1], comments=True)


@pytest.fixture
def docs_environment(tmp_path, monkeypatch):
    """Replaces every dataset with one small log, and makes every model tiny. Returns the examples' global variables."""
    item_ids, timestamps_in_2013_and_2014 = pl.col("item").str.replace("i", "sku-"), pl.col("time") - 220_000_000
    log = create_interactions().with_columns(item_ids, timestamps_in_2013_and_2014)
    log.write_csv(tmp_path / "orders.csv")
    products = [
        {"item": item_id, "title": f"model {index % 7}", "category": ("Shoes", "Hats")[index % 2], "price": index}
        for index, item_id in enumerate(log["item"].unique().sort())
    ]
    pl.DataFrame(products).write_csv(tmp_path / "products.csv")
    pl.DataFrame(products).with_columns(stock=pl.col("price") % 5).write_csv(tmp_path / "products-today.csv")

    def create_small_config(*args, **kwargs):
        config = create_config(*args, **kwargs)
        block_count = {"model.blocks": 0} if hasattr(config.model, "blocks") else {}
        return config.override(TINY | block_count | {"train.epochs": 1})

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "tfds"))
    monkeypatch.setattr(jaxrec, "create_config", create_small_config)
    monkeypatch.setattr(jaxrec, "generate_log", lambda **_: log)
    monkeypatch.setattr("jaxrec.datasets.loading.fetch_source", lambda *_: tmp_path / "orders.csv")
    monkeypatch.setattr("jaxrec.datasets.loading.generate_log", lambda seed: log)
    return {"frame": log, "in_stock": ["sku-1", "sku-2"]}


@pytest.mark.xdist_group("docs")
@pytest.mark.parametrize(
    "page",
    mark_slow_except(
        [page for page in PAGES if list_code_blocks(page) and page.name not in RESULT_PAGES],
        ROOT / "docs" / "how-to" / "custom-model.md",
    ),
    ids=lambda page: page.name,
)
def test_examples_on_a_page_run(page, docs_environment, cli):
    prerequisites = list_code_blocks(page.with_name("your-log.md")) if page.name == "serving.md" else []
    for language, block in prerequisites + list_code_blocks(page):
        if language == "python":
            if file_name := re.match(r"# (\w+\.py)\n", block):
                Path(file_name[1]).write_text(block)
            exec(block, docs_environment)
            continue
        for argv in list_commands(block):
            size_limits = {"tune": ["--trials", 1], "sweep": ["--seeds", 0]}.get(argv[0], [])
            status, _, errors = cli(*argv, *size_limits)
            assert status == 0, (argv, errors)


@pytest.mark.parametrize("name", RESULT_PAGES)
def test_commands_on_a_result_page_have_valid_flags_configs_and_fields(name):
    for _, block in list_code_blocks(ROOT / "docs" / name):
        for module in re.findall(r"-m benchmarks\.(\w+)", block):
            assert (ROOT / "benchmarks" / f"{module}.py").exists()
        for argv in list_commands(block):
            args = parse_arguments(argv)
            if argv[0] == "sweep":
                load_config_function(args.config, "get_sweep")
            elif argv[0].startswith("-"):
                jaxrec.get_config(args.config, args.overrides)


def test_every_built_in_sweep_resolves():
    for path in BUILT_IN_CONFIG_DIRECTORY.glob("sweeps/*.py"):
        grids = load_config_function(path, "get_sweep")()
        jobs = list(iterate_jobs(grids if isinstance(grids, list) else [grids], {}))
        assert jobs
        assert all(job.build_config().recipe.startswith(job.recipe) for job in jobs if job.seed == 0)


def test_generated_reference_pages_are_up_to_date():
    for path, expected in runpy.run_path(str(ROOT / "docs" / "generate_reference.py"))["render_pages"]().items():
        assert path.read_text() == expected, "Run: python docs/generate_reference.py"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_have_a_target(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles], file
