"""The base of every record. Records are stored and published, so fields are only ever added."""

import hashlib
import json
from typing import Any, Self

from pydantic import BaseModel, ConfigDict

BASELINE, DEPLOYED = 0, -1  # the numbers of those two trials


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()


class Record(BaseModel):
    model_config = ConfigDict(frozen=True)

    def but(self, **changes: Any) -> Self:
        """Return a validated copy with these fields changed."""
        if unknown := changes.keys() - self.__dict__.keys():
            raise TypeError(f"{type(self).__name__} has no field {', '.join(sorted(unknown))}")
        return type(self).model_validate(dict(self) | changes)
