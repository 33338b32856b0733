"""The values of `data.source`: the papers' preprocessed files, and the raw downloads from which they were derived."""

import re
from dataclasses import dataclass, replace

from jaxrec.common.errors import JaxrecError
from jaxrec.data.options import DataConfig
from jaxrec.data.readers.temproxrec_pickle import AMAZON_FIRST_DAY, STEAM_FIRST_DAY
from jaxrec.datasets import citations
from jaxrec.datasets.citations import Credit

_MCAULEY_URL = "https://mcauleylab.ucsd.edu/public_datasets/data"
_TEMPROXREC_URL = "https://raw.githubusercontent.com/temproxrec/TemProxRec/891a4729fb17f8b849a758ca2c7503e50458162f"
_SASREC_URL = "https://raw.githubusercontent.com/kang205/SASRec/e3738967fddab206d6eeb4fda433e7a7034dd8b1"


@dataclass(frozen=True)
class Source:
    """A downloadable file of interactions."""

    relative_path: str  # its path within JAXREC_RAW_DIR
    url: str
    credit: Credit
    digest: str = ""  # a SHA-256 or a Git blob id; empty if the publisher provides neither
    format: str = "auto"
    archive_member: str = ""  # the file to read within a zip archive
    first_day: str = AMAZON_FIRST_DAY  # the date of day 1 in a TemProxRec pickle


def _create_temproxrec_source(
    name: str, directory: str, blob_id: str, origin: Credit = citations.AMAZON_2014, first_day: str = AMAZON_FIRST_DAY
) -> Source:
    return Source(
        relative_path=f"temproxrec/{name}.pkl",
        url=f"{_TEMPROXREC_URL}/Data/preprocessed/{directory}-splitleave_one_out/dataset.pkl",
        credit=citations.TEMPROXREC.with_origin(origin),
        digest=blob_id,
        first_day=first_day,
    )


def _create_sasrec_source(name: str, blob_id: str, origin: Credit) -> Source:
    return Source(
        relative_path=f"sasrec/{name}.txt",
        url=f"{_SASREC_URL}/data/{name}.txt",
        credit=citations.SASREC.with_origin(origin),
        digest=blob_id,
    )


def _create_movielens_source(name: str, member: str, sha256: str) -> Source:
    return Source(
        relative_path=f"movielens/{name}.zip",
        url=f"https://files.grouplens.org/datasets/movielens/{name}.zip",
        credit=citations.MOVIELENS,
        digest=sha256,
        format="movielens",
        archive_member=f"{name}/{member}",
    )


SOURCES = {
    "beauty": _create_temproxrec_source("beauty", "beauty_min_uc5-min_sc5", "95fccb01feef1254a3a47c85c872a55b3977ea49"),
    "video": _create_temproxrec_source("video", "video_min_uc5-min_sc5", "47bfa531a0649fb8cb34c2f76a068f11cca588c5"),
    "book": _create_temproxrec_source("book", "books_min_uc20-min_sc30", "0d136a1d08adb59f6a5e0e0c4f7c497fd6c1555d"),
    "steam": _create_temproxrec_source(
        "steam", "steam_min_uc10-min_sc5", "815cc1d9120bbf35e56b4962e940dd9d92eab8c9", citations.STEAM, STEAM_FIRST_DAY
    ),
    "sasrec_games": _create_sasrec_source("Video", "f576455c76008a2c02a178c9d4ee930be632af89", citations.AMAZON_2014),
    "sasrec_beauty": _create_sasrec_source("Beauty", "cee2ab468d220772a9dfefed9aa9c492dc9b3418", citations.AMAZON_2014),
    "sasrec_steam": _create_sasrec_source("Steam", "a0e80e7ae37ef2cf9410daf23c3e28ea6f6c31b7", citations.STEAM),
    "sasrec_ml1m": _create_sasrec_source("ml-1m", "9ab8e3edb8742f8d8cc4911e3dee25e82a6fcc24", citations.MOVIELENS),
    "steam_reviews": Source(
        "steam/steam_reviews.json.gz", f"{_MCAULEY_URL}/steam/steam_reviews.json.gz", citations.STEAM
    ),
    "movielens_100k": _create_movielens_source(
        "ml-100k", "u.data", "50d2a982c66986937beb9ffb3aa76efe955bf3d5c6b761f4e3a7cd717c6a3229"
    ),
    "movielens_1m": _create_movielens_source(
        "ml-1m", "ratings.dat", "a6898adb50b9ca05aa231689da44c217cb524e7ebd39d264c56e2832f2c54e20"
    ),
    "movielens_20m": _create_movielens_source(
        "ml-20m", "ratings.csv", "96f243c338a8665f6bcc89c53edf6ee39162a846940de6b7c8c48aeada765ff3"
    ),
}

# A source's name is one of these editions and a category, as in `amazon2014_5core_Video_Games`.
AMAZON_PATH_TEMPLATES = {
    "amazon2014_5core": "amazon/categoryFiles/reviews_{}_5.json.gz",
    "amazon2014": "amazon/categoryFiles/ratings_{}.csv",
    "amazon2018_5core": "amazon_v2/categoryFilesSmall/{}_5.json.gz",
    "amazon2018": "amazon_v2/categoryFilesSmall/{}.csv",
    "amazon2023_5core": "amazon_2023/benchmark/5core/rating_only/{}.csv.gz",
}
_AMAZON_CREDITS = {
    "amazon2014": citations.AMAZON_2014,
    "amazon2018": citations.AMAZON_2018,
    "amazon2023": citations.AMAZON_2023,
}
SOURCE_NAMES = [*SOURCES, *(f"{edition}_CATEGORY" for edition in AMAZON_PATH_TEMPLATES)]


def find_source(name: str) -> Source | None:
    """Returns the source that `data.source` names, or None for `log` and `demo`, which have no download.

    Raises:
        JaxrecError: If there is no such source.
    """
    if name in (*SOURCES, "log", "demo"):
        return SOURCES.get(name)
    if source := find_amazon_source(name):
        return source
    raise JaxrecError(f"data.source can't be {name!r}. The sources are log, demo, {', '.join(SOURCE_NAMES)}.")


def resolve_reading_options(config: DataConfig) -> tuple[DataConfig, str]:
    """Returns `config` with its source's format unless one is set, and the date of day 1 in a TemProxRec pickle."""
    source = find_source(config.source)
    if source is None:
        return config, AMAZON_FIRST_DAY
    return replace(config, format=source.format) if config.format == "auto" else config, source.first_day


def find_amazon_source(name: str) -> Source | None:
    """Returns the source of a name of the form `EDITION_CATEGORY`, or None for any other name."""
    match = re.fullmatch(rf"({'|'.join(AMAZON_PATH_TEMPLATES)})_([A-Z]\w*)", name, re.ASCII)
    if match is None:
        return None
    edition, category = match.groups()
    release, url_path = edition.removesuffix("_5core"), AMAZON_PATH_TEMPLATES[edition].format(category)
    return Source(
        relative_path=f"{release}/{url_path.rpartition('/')[2]}",
        url=f"{_MCAULEY_URL}/{url_path}",
        credit=_AMAZON_CREDITS[release],
        format=release if url_path.endswith(".csv") else "auto",  # only the uncompressed CSV files have no header
    )
