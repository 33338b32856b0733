"""States an audit's statistics as sentences, each with its consequence for results."""

from collections.abc import Iterator

from jaxrec.data.dataset import MAX_REPEAT_FRACTION
from jaxrec.data.event_types import format_type_counts
from jaxrec.data.split_overlap import SplitOverlap
from jaxrec.reporting.audit_record import Finding, GivenSplitStatistics, LogStatistics, SplitStatistics


def create_findings(statistics: LogStatistics, max_len: int) -> list[Finding]:
    """Returns the findings in display order. `max_len` is the value of `data.max_len`."""
    findings = [*_describe_counts(statistics, max_len), *_describe_times(statistics), *_describe_order(statistics)]
    splits = statistics["splits"]
    if "given_split" in statistics:
        findings.append(_describe_given_split(statistics["given_split"], has_sort_columns="tied_pairs" in statistics))
        findings.append(_describe_test_targets("Given test", splits.get("given")))
        return findings
    findings.append(_describe_test_targets("Leave-one-out", splits.get("leave_one_out")))
    if "first" in statistics:
        findings.append(_describe_test_targets("Time split", splits.get("time")))
    return findings


def _describe_counts(statistics: LogStatistics, max_len: int) -> Iterator[Finding]:
    yield Finding(
        topic="Size",
        found=f"{statistics['users']:,} users, {statistics['items']:,} items, {statistics['events']:,} events.",
        meaning="The fewer the test users, the wider the intervals on every metric.",
    )
    if "event_types" in statistics:
        yield Finding(
            topic="Event types",
            found=f"{format_type_counts(statistics['event_types'])}. "
            f"The targets are {', '.join(statistics['target_event_types'])}.",
            meaning="Only events of data.target_event_types are evaluated, and count as seen or repeated.",
        )
    yield Finding(
        topic="History lengths",
        found=f"The median is {statistics['median_length']:g} and the longest {statistics['longest']:,}. "
        f"{statistics['under_3_events']:.1%} are under 3 events, "
        f"and {statistics['over_max_len']:.1%} are over data.max_len ({max_len}).",
        meaning="Leave-one-out can't test a user with under 3 events. A model reads only the newest data.max_len.",
    )
    yield Finding(
        topic="Popularity",
        found=f"The top 1% of items have {statistics['top_percent_share']:.1%} of events, "
        f"and {statistics['items_under_5_events']:.1%} of items have under 5.",
        meaning="The steeper the curve, the better popularity does, and the more uniform negatives inflate metrics.",
    )
    yield Finding(
        topic="Repeats",
        found=f"{statistics['repeats']:.1%} of events repeat one of the user's items, "
        f"or {statistics['repeats_per_user']:.1%} averaged over users.",
        meaning=f"If that average is above {MAX_REPEAT_FRACTION:.0%} in training, seen items stay in the ranking. "
        "Otherwise a repeat is a miss.",
    )


def _describe_times(statistics: LogStatistics) -> Iterator[Finding]:
    if "first" not in statistics:
        meaning = "A time split does not apply, nor do models that need times."
        yield Finding(topic="Time", found="There are no times.", meaning=meaning)
        return
    yield Finding(
        topic="Time",
        found=f"From {statistics['first']} to {statistics['last']}.",
        meaning="If volume changes over time, a time split tests on another mix of users.",
    )
    if statistics["duplicates"]:
        meaning = "If kept, they reward copying the last item. data.duplicates=drop removes them."
    else:
        meaning = "None can inflate the results."
    found = f"{statistics['duplicates']:,} rows repeat a user, item and time."
    yield Finding(topic="Duplicates", found=found, meaning=meaning)


def _describe_order(statistics: LogStatistics) -> Iterator[Finding]:
    if "tied_pairs" in statistics:
        found = f"{statistics['tied_pairs']:,} adjacent events share a basket"
        if statistics["tied_pairs"]:
            found += f", and {statistics['ties_ascending']:.1%} of them are in ascending order of item id"
        if statistics["ties_follow_ids"]:
            meaning = (
                "Ties are ordered by item id: a false signal that a model can learn. data.ties=shuffle removes it."
            )
        else:
            meaning = "Their order doesn't follow the item id."
        yield Finding(topic="Tied times", found=f"{found}.", meaning=meaning)
    if "sorted_by_item" in statistics:
        consequence = (
            "a model can learn that order" if "given_split" in statistics else "training stops unless data.ties=keep"
        )
        meaning = f"The file is sorted by item id, not by time, so {consequence}."
        yield Finding(topic="Row order", found=f"{statistics['sorted_by_item']}.", meaning=meaning)


def _describe_given_split(given_split: GivenSplitStatistics, has_sort_columns: bool) -> Finding:
    sizes = "; ".join(
        f"{split} has {event_count:,} events of {given_split['users'][split]:,} users"
        for split, event_count in given_split["events"].items()
    )
    overlap_notes = SplitOverlap(**given_split["overlap"]).describe(has_sort_columns)
    return Finding(topic="Given split", found=f"{sizes.capitalize()}.", meaning=" ".join(overlap_notes))


def _describe_test_targets(topic: str, split: SplitStatistics | None) -> Finding:
    if split is None:
        return Finding(topic=topic, found="It leaves no user to test.", meaning="This split can't be used.")
    found = (
        f"{split['test_users']:,} test users. {split['cold_targets']:.1%} of targets are not in training, "
        f"and {split['same_as_previous']:.1%} repeat the item before."
    )
    meaning = "No model can learn a target that isn't in training, and a repeat is found by copying."
    if "train_after_target" in split:
        found += f" On average {split['train_after_target']:.1%} of training events come after a test target."
        if split["train_after_target"] > 0:
            meaning += " The model learns from the future, which inflates its metrics."
        elif not split["tied_targets"]:
            meaning += " Nothing leaks from the future."
    if split["tied_targets"]:
        found += f" {split['tied_targets']:.1%} of users' last events share a basket with the event before."
        meaning += (
            " Under eval.tied_events=sequence, the rest of that basket leaks into the history and inflates metrics."
            " eval.tied_events=basket, the default unless the split is given or data.split=leave_one_out, withholds it."
        )
    return Finding(topic=topic, found=found, meaning=meaning)
