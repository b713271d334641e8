"""A kind of model that is searched by measurement alone."""

from autotune.kinds.tensor import TensorModel
from autotune.measure.session import Traits


class Unsimulated(TensorModel):
    traits = Traits(simulated=False)

    @classmethod
    def export_warnings(cls, run, trial, part):
        yield "it is a toy"
