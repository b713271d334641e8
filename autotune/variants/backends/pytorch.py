"""PyTorch. The runner casts a model as it loads it, so there is nothing to build."""

from autotune.records.config import Variant
from autotune.study.site import Site
from autotune.variants.backend import Backend


def obstacle(variant: Variant, site: Site) -> str | None:
    precision = variant.precision
    if precision in ("int8", "fp8"):
        return f"a PyTorch model is not converted to {precision}: list your own under 'variants'"
    if variant.runtime == "native" and precision != "fp32":
        return "Triton's PyTorch backend has no precision to set: list your own under 'variants'"
    if not variant.on_gpu and precision != "fp32" and precision not in site.half_precisions:
        return f"this CPU has no {precision} arithmetic"
    return None


BACKEND = Backend("pytorch", ("cpu", "gpu"), obstacle, "torch", "torch")
