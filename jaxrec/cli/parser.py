"""The commands' flags. This module imports no numerical library, so that `--help` is instant."""

import argparse
from collections.abc import Callable, Sequence
from typing import NamedTuple, NoReturn

from jaxrec.cli import commands
from jaxrec.common.errors import JaxrecError

_OVERRIDE_PREFIX = "--config."
_DEFAULT_COMMAND = "train"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise JaxrecError(f"{message[0].upper()}{message[1:]}. See `{self.prog} --help`.")


def _add_training_flags(parser: _Parser) -> None:
    parser.add_argument("--config", required=True, help="a config's name or file, with an optional :recipe")
    _add_output_workdir_flag(parser)


def _add_output_workdir_flag(parser: _Parser) -> None:
    parser.add_argument("--workdir", help="the directory to write to (default: under runs/)")


def _add_run_flags(parser: _Parser) -> None:
    parser.add_argument("--workdir", required=True, help="the run directory")
    parser.add_argument("--config", help="the config file that defines the run's custom model or components")


def _add_serving_flags(parser: _Parser) -> None:
    _add_run_flags(parser)
    parser.add_argument("--tested", action="store_true", help="use the tested checkpoint, not the refitted one")
    _add_item_flags(parser)


def _add_item_flags(parser: _Parser) -> None:
    parser.add_argument("--items", help="an item table whose new items are added, for a run that was trained with one")
    parser.add_argument("--item-embeddings", help="the vectors of those items, for a run that was trained with vectors")


def _add_json_flag(parser: _Parser) -> None:
    parser.add_argument("--json", action="store_true", help="print only JSON")


def _add_parallel_runs_flag(parser: _Parser, accelerator_default: int) -> None:
    parser.add_argument(
        "--parallel-runs",
        type=int,
        metavar="N",
        help="the maximum number of runs of equal shape that train in one program "
        f"(default: 1 on a CPU, and {accelerator_default} on an accelerator)",
    )


def _add_train_flags(parser: _Parser) -> None:
    _add_training_flags(parser)
    _add_json_flag(parser)
    parser.add_argument("--distributed", action="store_true", help="join the other hosts through jax.distributed")


def _add_evaluate_flags(parser: _Parser) -> None:
    _add_run_flags(parser)
    _add_json_flag(parser)


def _add_recommend_flags(parser: _Parser) -> None:
    _add_serving_flags(parser)
    parser.add_argument("--input", required=True, help="a log of the users' events")
    parser.add_argument("--output", required=True, help="a .csv or .parquet file")
    parser.add_argument("--k", type=int, default=10, help="items for each user (default: 10)")
    parser.add_argument(
        "--at", help="the request time (default: the user's last event, or the end of training if later)"
    )
    parser.add_argument("--exclude-seen", action=argparse.BooleanOptionalAction, help="default: as in the run's test")
    parser.add_argument(
        "--complete-basket",
        action="store_true",
        help="recommend additions to each user's last basket",
    )
    list_format = (
        "a file with one id on each line or with the header user,item, or a condition such as category=Shoes or "
        "'price<=20'; may be repeated"
    )
    parser.add_argument("--allowed", action="append", help=f"the only items to recommend: {list_format}")
    parser.add_argument("--blocked", action="append", help=f"items never to recommend: {list_format}")


def _add_update_flags(parser: _Parser) -> None:
    _add_run_flags(parser)
    parser.add_argument("--input", required=True, help="a log of the new events, or the whole longer log")
    parser.add_argument("--output", required=True, help="the new run directory")
    _add_item_flags(parser)
    _add_json_flag(parser)


def _add_export_flags(parser: _Parser) -> None:
    _add_serving_flags(parser)
    parser.add_argument("--output", help="a directory (default: WORKDIR/export)")


def _add_audit_flags(parser: _Parser) -> None:
    _add_json_flag(parser)
    parser.add_argument("--input", help="a log file")
    parser.add_argument("--items", help="an item table (default: data.items_path)")
    parser.add_argument("--config", help="a config whose data to describe")


def _add_sweep_flags(parser: _Parser) -> None:
    _add_output_workdir_flag(parser)
    parser.add_argument("--config", required=True, help="a file with a function get_sweep")
    parser.add_argument("--seeds", type=int, nargs="+", help="run only these of the sweep's seeds")
    parser.add_argument("--recipes", nargs="+", help="run only these of the sweep's recipes")
    _add_parallel_runs_flag(parser, accelerator_default=16)


def _add_tune_flags(parser: _Parser) -> None:
    _add_training_flags(parser)
    parser.add_argument("--recipes", nargs="+", default=[], help="the recipes to tune (default: the config's own)")
    parser.add_argument("--trials", type=int, default=20, help="for each recipe (default: 20)")
    parser.add_argument("--space", help="a file with a function get_space")
    _add_parallel_runs_flag(parser, accelerator_default=4)


def _add_split_flags(parser: _Parser) -> None:
    parser.add_argument("--workdir", help="the run whose split to write")
    parser.add_argument(
        "--config", help="a config whose split to write or, with --workdir, the file that defines the run's splitter"
    )
    parser.add_argument("--output", required=True, help="a directory")
    parser.add_argument("--format", choices=["csv", "parquet"], default="csv", help="of the tables (default: csv)")


def _add_score_flags(parser: _Parser) -> None:
    parser.add_argument("--workdir", required=True, help="the run whose test targets to score on")
    parser.add_argument("--input", required=True, help="a CSV or Parquet table with the columns user, rank and item")
    parser.add_argument("--name", required=True, help="the model's name in tables")
    parser.add_argument("--output", required=True, help="a new directory, which `jaxrec report` accepts")
    parser.add_argument("--seed", type=int, default=0, help="the tool's seed; one name's seeds form a row (default: 0)")
    parser.add_argument("--config", help="the config file that defines the run's custom splitter")
    _add_json_flag(parser)


def _add_report_flags(parser: _Parser) -> None:
    parser.add_argument("directories", nargs="+", metavar="DIR", help="runs, or directories of runs")
    parser.add_argument("--metrics", help="comma-separated (default: hr@10,ndcg@10 and the runs' custom metrics)")
    parser.add_argument(
        "--format", choices=["terminal", "markdown", "latex", "csv"], default="terminal", help="to print"
    )
    parser.add_argument("--output", action="append", default=[], help="also write this .md, .tex, .csv or .html file")
    parser.add_argument("--times", action="store_true", help="add a column of training times")


def _add_list_flags(parser: _Parser) -> None:
    parser.add_argument("--config", default="demo", help="the config whose values to show (default: demo)")
    parser.add_argument(
        "--format",
        choices=["terminal", "markdown"],
        default="terminal",
        help="markdown prints the reference of all built-in fields, with their types and defaults",
    )


class _Command(NamedTuple):
    summary: str
    example: str
    add_flags: Callable[[_Parser], None]
    run: Callable[[argparse.Namespace], None]


_COMMANDS = {
    "train": _Command(
        summary="train and test, or resume",
        example="--config steam:sasrec --workdir runs/steam --config.train.epochs=5",
        add_flags=_add_train_flags,
        run=commands.run_train,
    ),
    "evaluate": _Command(
        summary="evaluate a run's checkpoint again",
        example="evaluate --workdir runs/steam --config.eval.seed=1",
        add_flags=_add_evaluate_flags,
        run=commands.run_evaluate,
    ),
    "recommend": _Command(
        summary="write each user's top items",
        example="recommend --workdir runs/shop --input orders.csv --output top.csv",
        add_flags=_add_recommend_flags,
        run=commands.run_recommend,
    ),
    "update": _Command(
        summary="continue a served model on new events, in a new directory",
        example="update --workdir runs/monday --input orders.csv --output runs/tuesday",
        add_flags=_add_update_flags,
        run=commands.run_update,
    ),
    "export": _Command(
        summary="write item vectors and a jax.export scorer",
        example="export --workdir runs/shop --output served",
        add_flags=_add_export_flags,
        run=commands.run_export,
    ),
    "audit": _Command(
        summary="describe a log before training",
        example="audit --input orders.csv",
        add_flags=_add_audit_flags,
        run=commands.run_audit,
    ),
    "sweep": _Command(
        summary="run a grid of configs, recipes and seeds",
        example="sweep --config sweeps/demo --workdir runs/grid",
        add_flags=_add_sweep_flags,
        run=commands.run_sweep,
    ),
    "tune": _Command(
        summary="search hyperparameters on validation",
        example="tune --config demo --recipes sasrec temproxrec --trials 20",
        add_flags=_add_tune_flags,
        run=commands.run_tune,
    ),
    "split": _Command(
        summary="write a run's split as files for another tool",
        example="split --workdir runs/steam --output steam-split",
        add_flags=_add_split_flags,
        run=commands.run_split,
    ),
    "score": _Command(
        summary="evaluate another tool's lists on a run's test targets",
        example="score --workdir runs/steam --input ease.csv --name ease --output runs/steam-ease",
        add_flags=_add_score_flags,
        run=commands.run_score,
    ),
    "report": _Command(
        summary="compare finished runs",
        example="report runs/grid --output table.tex --output report.html",
        add_flags=_add_report_flags,
        run=commands.run_report,
    ),
    "list": _Command(
        summary="show the configs, recipes and fields",
        example="list --config steam:sasrec",
        add_flags=_add_list_flags,
        run=commands.run_list,
    ),
}


def parse_arguments(argv: Sequence[str]) -> argparse.Namespace:
    """Parses a command line, whose command defaults to `train`.

    Returns:
        The flags, with the `--config.NAME=VALUE` pairs in `overrides` and the command's function in `run_command`.

    Raises:
        JaxrecError: If a command or flag is unknown, or a value is missing.
    """
    overrides, flags = _separate_overrides(argv)
    if not argv:
        flags = ["--help"]
    elif not flags or (flags[0].startswith("-") and flags[0] not in ("-h", "--help")):
        flags = [_DEFAULT_COMMAND, *flags]
    return _create_parser().parse_args(flags, argparse.Namespace(overrides=overrides))


def _separate_overrides(argv: Sequence[str]) -> tuple[dict[str, str], list[str]]:
    """Returns the values of `--config.NAME=VALUE` and `--config.NAME VALUE` by name, and the other arguments."""
    overrides, flags, arguments = {}, [], iter(argv)
    for argument in arguments:
        if not argument.startswith(_OVERRIDE_PREFIX):
            flags.append(argument)
            continue
        name, separator, value = argument.removeprefix(_OVERRIDE_PREFIX).partition("=")
        if not separator:
            next_argument = next(arguments, None)
            if next_argument is None or next_argument.startswith("--"):
                raise JaxrecError(f"{argument} needs a value, as in {argument}=VALUE.")
            value = next_argument
        overrides[name] = value
    return overrides, flags


def _create_parser() -> _Parser:
    examples = "".join(f"\n  jaxrec {command.example}" for command in _COMMANDS.values())
    parser = _Parser(
        "jaxrec",
        description="Sequential recommendation in JAX.",
        epilog=f"Set any config field with --config.NAME=VALUE.\n\nexamples:{examples}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    subparsers = parser.add_subparsers(title=f"commands ({_DEFAULT_COMMAND} is the default)", metavar="COMMAND")
    for name, command in _COMMANDS.items():
        subparser = subparsers.add_parser(
            name,
            help=command.summary,
            description=command.summary,
            epilog=f"example:\n  jaxrec {command.example}",
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        subparser.set_defaults(run_command=command.run)
        command.add_flags(subparser)
    return parser
