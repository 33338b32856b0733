"""Each command as a call to the Python interface. Imports are inside the functions, so that `--help` is instant."""

import json
import os
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jaxrec
from jaxrec.common.errors import JaxrecError
from jaxrec.common.paths import parse_path

if TYPE_CHECKING:
    from jaxrec.common.components import Component
    from jaxrec.serving.recommender import Recommender


def run_train(args: Namespace) -> None:
    """Runs `jaxrec train`."""
    from jaxrec.parallel.processes import initialize_distributed, is_primary_process

    if args.distributed:
        initialize_distributed()
    results = jaxrec.train(jaxrec.get_config(args.config, args.overrides), args.workdir)
    if is_primary_process():
        _print_results(results, args.json)


def run_evaluate(args: Namespace) -> None:
    """Runs `jaxrec evaluate`."""
    if args.config:
        config = jaxrec.get_config(args.config)  # loaded once, because each load creates new classes
        results = jaxrec.evaluate(args.workdir, args.overrides, config.model, config.components)
    else:
        results = jaxrec.evaluate(args.workdir, args.overrides)
    _print_results(results, args.json)


def run_recommend(args: Namespace) -> None:
    """Runs `jaxrec recommend`."""
    _protect_config_file(args, [parse_path(args.output)])
    jaxrec.recommend_file(
        _load_recommender(args),
        args.input,
        args.output,
        k=args.k,
        at=args.at,
        exclude_seen=args.exclude_seen,
        allowed=_parse_item_selection(args.allowed),
        blocked=_parse_item_selection(args.blocked),
        complete_basket=args.complete_basket,
        overrides=args.overrides,
    )


def run_update(args: Namespace) -> None:
    """Runs `jaxrec update`."""
    config = jaxrec.get_config(args.config) if args.config else None
    results = jaxrec.update(
        args.workdir,
        args.input,
        args.output,
        items=args.items,
        item_embeddings=args.item_embeddings,
        overrides=args.overrides,
        model=config.model if config else None,
        components=config.components if config else (),
    )
    _print_results(results, args.json)


def run_export(args: Namespace) -> None:
    """Runs `jaxrec export`."""
    from jaxrec.serving.export import EXPORT_FILES

    _reject_overrides(args)
    output_directory = parse_path(args.output) if args.output else parse_path(args.workdir) / "export"
    _protect_config_file(args, [output_directory / name for name in EXPORT_FILES])
    jaxrec.export(_load_recommender(args), output_directory)


def run_audit(args: Namespace) -> None:
    """Runs `jaxrec audit`."""
    config = jaxrec.get_config(args.config) if args.config else None
    overrides = args.overrides | {"data.path": args.input} if args.input else args.overrides
    _print_results(jaxrec.audit(config, overrides, args.items), args.json)


def run_split(args: Namespace) -> None:
    """Runs `jaxrec split`."""
    from jaxrec.workflows.split_export import list_output_paths

    if not args.workdir and not args.config:
        raise JaxrecError("split needs --workdir or --config. See `jaxrec split --help`.")
    _protect_config_file(args, list(list_output_paths(parse_path(args.output), args.format).values()))
    source = args.workdir or jaxrec.get_config(args.config)
    components = _load_components(args) if args.workdir else ()
    jaxrec.export_split(source, args.output, args.format, args.overrides, components)


def run_score(args: Namespace) -> None:
    """Runs `jaxrec score`."""
    results = jaxrec.score(
        args.workdir,
        args.input,
        name=args.name,
        output=args.output,
        seed=args.seed,
        overrides=args.overrides,
        components=_load_components(args),
    )
    _print_results(results, args.json)


def run_report(args: Namespace) -> None:
    """Runs `jaxrec report`."""
    from jaxrec.evaluation.metrics import DEFAULT_METRICS

    _reject_overrides(args)
    metrics = DEFAULT_METRICS if args.metrics is None else args.metrics.split(",")
    report = jaxrec.report(*args.directories, metrics=metrics, times=args.times)
    if args.output:
        report.save(*args.output)
    if args.format == "terminal":
        _print_results(report)
    else:
        renderers = {"markdown": report.markdown, "latex": report.latex, "csv": report.csv}
        print(renderers[args.format](), end="")


def run_sweep(args: Namespace) -> None:
    """Runs `jaxrec sweep`, and prints a report of the runs that finished."""
    workdir = args.workdir or f"runs/sweep-{Path(args.config).stem}"
    result = jaxrec.sweep(
        args.config, workdir, args.overrides, args.seeds, args.recipes, parallel_runs=args.parallel_runs
    )
    if result.finished:
        _print_results(jaxrec.report(*result.finished))
    if result.failed:
        failures = "".join(f"\n  {run_directory}: {cause}" for run_directory, cause in result.failed.items())
        raise JaxrecError(f"{len(result.failed)} of {len(result.failed) + len(result.finished)} runs failed:{failures}")


def run_tune(args: Namespace) -> None:
    """Runs `jaxrec tune`."""
    from jaxrec.config.files import load_config_function, split_config_name
    from jaxrec.storage.output_protection import validate_output_paths

    space = load_config_function(args.space, "get_space")() if args.space else None
    workdir = args.workdir or f"runs/tune-{Path(split_config_name(args.config)[0]).stem}"
    validate_output_paths([parse_path(workdir) / "best.py"], [args.space])
    results = jaxrec.tune(
        args.config, workdir, args.recipes, args.trials, space, args.overrides, parallel_runs=args.parallel_runs
    )
    _print_results(results, as_json=True)


def run_list(args: Namespace) -> None:
    """Runs `jaxrec list`."""
    from jaxrec.cli.listing import build_listing, format_config_reference

    if args.format == "markdown":
        _reject_overrides(args)
        print(format_config_reference(), end="")
    else:
        _print_results(build_listing(jaxrec.get_config(args.config, args.overrides)))


def _load_recommender(args: Namespace) -> "Recommender":
    model = jaxrec.get_config(args.config).model if args.config else None
    return jaxrec.load(args.workdir, model, args.tested, items=args.items, item_embeddings=args.item_embeddings)


def _parse_item_selection(values: list[str] | None) -> Any:
    """Converts the values of `--allowed` or `--blocked`. A value is a file, unless it is a condition and no file."""
    from jaxrec.serving.attributes import CONDITION_REGEX

    if values is None:
        return None
    entries = [
        value if CONDITION_REGEX.match(value) and not os.path.lexists(value) else Path(value) for value in values
    ]
    return entries[0] if len(entries) == 1 else entries


def _load_components(args: Namespace) -> Sequence["Component"]:
    return jaxrec.get_config(args.config).components if args.config else ()


def _protect_config_file(args: Namespace, outputs: list[Path]) -> None:
    if not args.config:
        return
    from jaxrec.config.files import split_config_name
    from jaxrec.storage.output_protection import validate_output_paths

    config_file, _ = split_config_name(args.config)
    if Path(config_file).is_file():
        validate_output_paths(outputs, [config_file])


def _reject_overrides(args: Namespace) -> None:
    if args.overrides:
        raise JaxrecError(f"This command takes no config fields, such as {next(iter(args.overrides))}.")


def _print_results(results: Any, as_json: bool = False) -> None:
    from jaxrec.cli.terminal import print_renderable

    if as_json:
        print(json.dumps(results, indent=1))
    else:
        print_renderable(results)
