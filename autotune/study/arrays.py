"""One name for an array of any shape and type, which numpy 1 and 2 both accept."""

from typing import Any, TypeAlias

import numpy as np

Array: TypeAlias = np.ndarray[Any, Any]
