"""AutoUAVFormer's architecture search: supernet training, evolution and fine-tuning."""

import uavkernels.models  # noqa: F401  First, as it says what to install.
from uavkernels.search.run import SearchResult, search
from uavkernels.search.settings import SearchSettings
from uavkernels.search.space import SearchSpace
from uavkernels.search.supernet import Supernet

__all__ = ["SearchResult", "SearchSettings", "SearchSpace", "Supernet", "search"]
