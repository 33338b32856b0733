"""The built-in models. A run directory stores the name of one of these, or of a custom class."""

from jaxrec.models.base import Model
from jaxrec.models.content import ContentNeighbours
from jaxrec.models.counting import ItemNeighbours, Markov, Popularity, RepeatLast, Trending
from jaxrec.models.gru4rec import GRU4Rec
from jaxrec.models.hstu import HSTU
from jaxrec.models.next_basket import TIFUKNN, FrequentItems
from jaxrec.models.sasrec import SASRec
from jaxrec.models.tempo import Tempo
from jaxrec.models.temproxrec import TemProxRec
from jaxrec.models.tisasrec import TiSASRec

_NEURAL_MODELS = Tempo, SASRec, TemProxRec, GRU4Rec, TiSASRec, HSTU
_COUNTING_MODELS = Popularity, Trending, RepeatLast, Markov, ItemNeighbours, ContentNeighbours
_BASKET_MODELS = FrequentItems, TIFUKNN
BUILT_IN_MODELS: dict[str, type[Model]] = {
    model.__name__: model for model in (*_NEURAL_MODELS, *_COUNTING_MODELS, *_BASKET_MODELS)
}


def is_built_in(model_class: type[Model]) -> bool:
    """Returns whether `model_class` is exactly a built-in class, rather than a subclass or a class of the same name."""
    return BUILT_IN_MODELS.get(model_class.__name__) is model_class
