"""What `jaxrec.score` did with another tool's lists, as it is stored in `metrics.json` and described in reports."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ListSummary:
    """The `lists` entry of a scored run's `metrics.json`. A request is one test basket, which needs one list.

    Attributes:
        request_count: The number of test requests.
        missing_request_count: Requests with no list, whose targets are misses.
        max_length: The last rank of the longest list, after items are removed. Larger cutoffs have no value.
        length_counts: Pairs of a length and the number of lists that have it and omit some eligible item.
        ignored_list_count: Lists of users or requests that are not in the test.
        unknown_item_count: Removed entries whose item is outside the run's catalog.
        seen_item_count: Removed entries whose item is in the request's history. None if they could not be identified.
        duplicate_item_count: Entries that repeat an item of their list.
        tied_list_count: Lists in which different items have equal ranks.
        gapped_list_count: Lists that skip a rank.
        first_rank: 0 or 1, the rank of the top item in the input.
    """

    request_count: int
    missing_request_count: int
    max_length: int
    length_counts: list[list[int]]
    ignored_list_count: int
    unknown_item_count: int
    seen_item_count: int | None
    duplicate_item_count: int
    tied_list_count: int
    gapped_list_count: int
    first_rank: int

    def describe_adjustments(self, cutoff: int) -> list[str]:
        """Returns a sentence for each fact that affects how metrics at `cutoff` compare with a trained run's."""
        sentences = []
        if self.missing_request_count:
            sentences.append(
                f"{self.missing_request_count:,} of {self.request_count:,} test requests have no list, "
                "and count as misses."
            )
        if self.unknown_item_count:
            sentences.append(f"Removed {self.unknown_item_count:,} entries whose items are outside the run's catalog.")
        if self.seen_item_count is None:
            sentences.append(
                "Seen items were not removed, because the run's data was unavailable. "
                "If the lists contain any, the metrics are too low."
            )
        elif self.seen_item_count:
            sentences.append(f"Removed {self.seen_item_count:,} entries that are seen items, as the run does.")
        cutoff = min(cutoff, self.max_length)
        if short_list_count := sum(count for length, count in self.length_counts if length < cutoff):
            sentences.append(
                f"{short_list_count:,} lists have fewer than {cutoff} eligible items, "
                f"so the metrics at {cutoff} may be lower than with longer lists."
            )
        return sentences

    def describe_input(self) -> list[str]:
        """Returns a sentence for each irregularity of the input, with how it was interpreted."""
        sentences = []
        if self.first_rank == 0:
            sentences.append("The ranks count from 0.")
        if self.ignored_list_count:
            sentences.append(f"Ignored {self.ignored_list_count:,} lists that belong to no test request.")
        if self.duplicate_item_count:
            sentences.append(
                f"{self.duplicate_item_count:,} entries repeat an item of their list. It counts at its first rank only."
            )
        if self.tied_list_count:
            sentences.append(
                f"{self.tied_list_count:,} lists have equal ranks. "
                "Those items are ordered by a fixed hash of their ids, as equal scores are."
            )
        if self.gapped_list_count:
            sentences.append(
                f"{self.gapped_list_count:,} lists skip ranks. Later items keep their ranks: "
                "renumber the lists if the gaps are items that were filtered out."
            )
        return sentences
