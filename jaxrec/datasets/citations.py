"""The homepages and BibTeX citations of the named sources."""

from dataclasses import dataclass
from typing import Self


@dataclass(frozen=True)
class Credit:
    """Where a dataset is published, and what to cite for it."""

    homepage: str
    citations: tuple[str, ...]

    def with_origin(self, origin: Self) -> Self:
        """Adds the citations of the data from which this data was derived."""
        return type(self)(self.homepage, tuple(dict.fromkeys((*self.citations, *origin.citations))))


def _format_bibtex(entry_type: str, key: str, **fields: str | int) -> str:
    lines = [f"  {name} = {{{value}}}," for name, value in fields.items()]
    return "\n".join([f"@{entry_type}{{{key},", *lines, "}"])


_TEMPROXREC_PAPER = _format_bibtex(
    "misc",
    "jung2024sequential",
    title="Sequential Recommendation on Temporal Proximities with Contrastive Learning and Self-Attention",
    author="Jung, Hansol and Seo, Hyunwoo and Lim, Chiehyeon",
    year=2024,
    eprint="2402.09784",
    archivePrefix="arXiv",
)
_SASREC_PAPER = _format_bibtex(
    "inproceedings",
    "kang2018self",
    title="Self-Attentive Sequential Recommendation",
    author="Kang, Wang-Cheng and McAuley, Julian",
    booktitle="ICDM",
    year=2018,
)
_AMAZON_2014_PAPERS = (
    _format_bibtex(
        "inproceedings",
        "mcauley2015image",
        title="Image-based Recommendations on Styles and Substitutes",
        author="McAuley, Julian and Targett, Christopher and Shi, Qinfeng and van den Hengel, Anton",
        booktitle="SIGIR",
        year=2015,
    ),
    _format_bibtex(
        "inproceedings",
        "he2016ups",
        title="Ups and Downs: Modeling the Visual Evolution of Fashion Trends with One-Class Collaborative Filtering",
        author="He, Ruining and McAuley, Julian",
        booktitle="WWW",
        year=2016,
    ),
)
_AMAZON_2018_PAPER = _format_bibtex(
    "inproceedings",
    "ni2019justifying",
    title="Justifying Recommendations using Distantly-Labeled Reviews and Fine-Grained Aspects",
    author="Ni, Jianmo and Li, Jiacheng and McAuley, Julian",
    booktitle="EMNLP",
    year=2019,
)
_AMAZON_2023_PAPER = _format_bibtex(
    "misc",
    "hou2024bridging",
    title="Bridging Language and Items for Retrieval and Recommendation",
    author="Hou, Yupeng and Li, Jiacheng and He, Zhankui and Yan, An and Chen, Xiusi and McAuley, Julian",
    year=2024,
)
_MOVIELENS_PAPER = _format_bibtex(
    "article",
    "harper2015movielens",
    title="The MovieLens Datasets: History and Context",
    author="Harper, F. Maxwell and Konstan, Joseph A.",
    journal="ACM Transactions on Interactive Intelligent Systems",
    year=2015,
)

TEMPROXREC = Credit("https://github.com/temproxrec/TemProxRec", (_TEMPROXREC_PAPER,))
SASREC = Credit("https://github.com/kang205/SASRec", (_SASREC_PAPER,))
STEAM = Credit("https://cseweb.ucsd.edu/~jmcauley/datasets.html#steam_data", (_SASREC_PAPER,))
MOVIELENS = Credit("https://grouplens.org/datasets/movielens/", (_MOVIELENS_PAPER,))
AMAZON_2014 = Credit("https://cseweb.ucsd.edu/~jmcauley/datasets/amazon/links.html", _AMAZON_2014_PAPERS)
AMAZON_2018 = Credit("https://cseweb.ucsd.edu/~jmcauley/datasets/amazon_v2/", (_AMAZON_2018_PAPER,))
AMAZON_2023 = Credit("https://amazon-reviews-2023.github.io/", (_AMAZON_2023_PAPER,))
# Generated data has no publisher. TFDS supplies its default for an empty homepage.
GENERATED = Credit("", (_format_bibtex("misc", "jaxrec", title="jaxrec: Sequential Recommendation in JAX"),))
