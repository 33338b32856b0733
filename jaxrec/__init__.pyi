from .common.errors import JaxrecError as JaxrecError
from .config.files import get_config as get_config
from .config.schema import Config as Config
from .data.generated import generate_log as generate_log
from .data.packing import Batch as Batch
from .models.base import Model as Model
from .models.layers import visible as visible
from .reporting.audit import audit as audit
from .reporting.report import report as report
from .serving.batch_inference import recommend_file as recommend_file
from .serving.export import export as export
from .serving.recommender import load as load
from .workflows.sweep import Sweep as Sweep
from .workflows.sweep import sweep as sweep
from .workflows.train import evaluate as evaluate
from .workflows.train import train as train
from .workflows.tune import tune as tune

__version__: str
