"""Names the type of an array of any shape and dtype, in a way that numpy 1 and 2 both accept."""

from typing import Any, TypeAlias

import numpy as np

Array: TypeAlias = np.ndarray[Any, Any]
