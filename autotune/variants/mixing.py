"""Chooses the layers that a mixed variant keeps in floats. Runs in the build process, and on the
calibration rows alone."""

import bisect
import os
from collections.abc import Collection
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import numpy as np
import onnx

from autotune.records import SEARCH, Record
from autotune.variants.backend import Unbuildable
from autotune.variants.sensitivity import PERCENTILES, Feeds, Ranges, Simulator, survey, tapped

STEP = 2.5  # each mix distorts the outputs so many times less than the one before
MOST_FLOAT_SHARE = 0.6  # of the multiplications: with more, little of int8's gain is left
FEWEST_ROWS, MOST_ROWS = 4, 32
RANKING_PRODUCTS = 1.5e12  # the multiplications that ranking may take, about a minute on two cores
SAFE_FP16 = 65504 / 4  # other rows may reach further than those that calibrate


@dataclass(frozen=True)
class Mix:
    level: int  # from 1
    memo: Path  # where the plan for all the levels is kept


class Plan(Record):
    percentile: float
    ranges: Ranges
    floats: list[list[str]]  # for each level, the layers that stay in floats
    float_shares: list[float]  # of the multiplications


def planned(
    path: Path, names: Collection[str], rows: Feeds, is_static: bool, mix: Mix
) -> tuple[list[str], Ranges]:
    """Return the layers that a mix keeps in floats, and any ranges in the place of min-max."""
    if not mix.memo.exists():
        partial = mix.memo.with_suffix(f".{os.getpid()}")
        partial.write_text(make_plan(path, names, rows, is_static).model_dump_json())
        partial.replace(mix.memo)
    plan = Plan.model_validate_json(mix.memo.read_text())
    if mix.level > len(plan.floats):
        raise Unbuildable(f"to be nearer, it would compute over {MOST_FLOAT_SHARE:.0%} in floats")
    return plan.floats[mix.level - 1], plan.ranges if plan.percentile < PERCENTILES[0] else {}


def make_plan(path: Path, names: Collection[str], rows: Feeds, is_static: bool) -> Plan:
    """Rank the layers by their harm for their cost, and find the fewest that each level needs."""
    if not names:
        raise Unbuildable("its layers are inside branches or loops, where they cannot be ranked")
    graph = onnx.load(path, load_external_data=False).graph
    layers = [node for node in graph.node if node.name in names]
    weights = {tensor.name: tensor for tensor in graph.initializer}
    costs, ranges = survey(path, layers, weights, rows[: MOST_ROWS if is_static else FEWEST_ROWS])
    count = RANKING_PRODUCTS / len(names) / sum(costs.values())
    simulator = Simulator(
        path, names, rows[: int(np.clip(count, FEWEST_ROWS, MOST_ROWS))], is_static
    )
    whole = {
        p: simulator.distortion(names, ranges[p]) for p in PERCENTILES[: None if is_static else 1]
    }
    percentile = min(whole, key=whole.__getitem__)
    harms = {name: simulator.distortion([name], ranges[percentile]) for name in names}
    ranked = sorted(names, key=lambda name: -harms[name] / costs[name])
    shares = np.cumsum([0, *(costs[name] for name in ranked)]) / sum(costs.values())
    most, found = int((shares <= MOST_FLOAT_SHARE).sum()) - 1, {0: whole[percentile]}

    def left(kept: int) -> float:
        if kept not in found:
            found[kept] = simulator.distortion(ranked[kept:], ranges[percentile])
        return found[kept]

    counts, goal = list[int](), whole[PERCENTILES[0]] / STEP
    while len(counts) < SEARCH.mixes and (least := counts[-1] + 1 if counts else 0) <= most:
        kept = bisect.bisect_left(range(most), True, least, key=lambda n: left(n) <= goal)
        if kept or percentile < PERCENTILES[0]:
            counts.append(kept)
        if not counts or kept == most:
            break
        goal = left(kept) / STEP
    return Plan(
        percentile=percentile,
        ranges=ranges[percentile],
        floats=[ranked[:kept] for kept in counts],
        float_shares=[float(shares[kept]) for kept in counts],
    )


def overflowing(model: onnx.ModelProto, path: Path, rows: Feeds) -> list[str]:
    """Name the nodes that make or read a value too large for fp16. `path` is the model's file."""
    inferred = onnx.shape_inference.infer_shapes(onnx.load(path, load_external_data=False)).graph
    values = (*inferred.input, *inferred.value_info, *inferred.output)
    names = [v.name for v in values if v.type.tensor_type.elem_type == onnx.TensorProto.FLOAT]
    session, large = tapped(path, names), set[str]()
    floats = (t for t in model.graph.initializer if t.data_type == onnx.TensorProto.FLOAT)
    weights = ((tensor.name, onnx.numpy_helper.to_array(tensor)) for tensor in floats)
    seen = (zip(names, session.run(names, feed), strict=True) for feed in rows[:MOST_ROWS])
    for name, tensor in chain(weights, chain.from_iterable(seen)):
        sizes = np.abs(tensor)  # a mask's huge value is clamped with no harm
        large |= {name} if ((sizes > SAFE_FP16) & (sizes < 1e30)).any() else set()
    if not large:
        raise Unbuildable("no value overflows fp16 on the calibration rows")
    return [node.name for node in model.graph.node if large & {*node.input, *node.output}]
