"""The thresholds of measuring and searching. Each run stores the values that it went by.

Where no comment gives a source, a value is a judgement, and its evidence is the benchmarks in
docs/results.md and the tests on the virtual bench. Run both again after changing one.
"""

from autotune.records.base import Record


class MeasurePolicy(Record):
    # Warm-up. TorchScript optimises over its first calls, and GPU libraries load kernels then.
    fewest_first_calls: int = 3  # for each instance
    most_first_calls: int = 10
    first_calls_s: float = 5.0  # after this long, the fewest calls are enough
    batch_sizes_s: float = 10.0  # to meet each batch size; the rest are met if a probe needs them
    lead_in_share: float = 0.05  # of a probe's requests, sent first and not judged
    lead_in_s: float = 0.25
    # Calibration of the simulation.
    lone_requests_s: float = 0.25
    contention_rounds: int = 3
    contending_factor: float = 1.5  # instances that slow each other less count as simply slower
    most_jitter: float = 1.0  # as a share of a batch's time
    busy_client_share: float = 0.8  # a closed loop this busy shows the generator's limit
    ramp_gain_factor: float = 1.15  # rates of a ramp that are this close are equal
    ramp_latency_factor: int = 3  # a ramp ends at this many times the latency bound
    simulated_requests: int = 30_000
    like_load_share: float = 0.2  # probes whose rates are this close have comparable batch times
    # Load. On a busy host, Triton's HTTP front end has lost answers when 290 were ready at once.
    most_in_flight: int = 256
    tolerated_error_share: float = 0.02  # count as misses; more is a crash
    fewest_requests: int = 20
    fewest_brief_requests: int = 120  # enough for a replay in the simulation
    most_spanning_requests: int = 50_000  # when a probe grows to span a long target
    most_requests: int = 5_000_000  # what the generator may hold in memory
    hopeless_factor: int = 8  # times the allowed misses end a search probe
    # The search for a config's limit.
    probe_budget_share: float = 1 / 30  # the most that one search probe takes
    losing_share: float = 0.7  # a probe under this share of the rate to beat ...
    losing_probe_s: float = 1.5  # ... lasts at most this long
    ramp_shortfall_factor: float = 1.35  # a ramp is too short to reach the full rate
    unsimulated_start_share: float = 0.8  # of the ramp's rate, for the first probe
    unsimulated_probe_lengths: int = 3  # the time that all its probes may take
    trusted_distance: float = 0.15  # log ratio of an estimate to its probe's rate
    most_trusted_distance: float = 0.4  # the same, on an unsteady machine
    aim_share: float = 0.96  # of the estimate: a probe just under the limit runs to its end
    lucky_share: float = 0.9  # a pass whose estimate is under this share of its rate was luck
    raise_factor: float = 1.4  # from a rate that met the target, while none has missed
    back_off_shares: tuple[float, ...] = (0.8, 0.5)  # after the first miss, and after later ones
    tight_bracket_factor: float = 1.08
    close_race_shares: tuple[float, ...] = (0.99, 1.06)  # of the rate to beat
    most_probes: int = 8
    simulation_error_share: float = 0.015
    # Confirmation, drift and the burst. A pass needs MLPerf's count: see load/evidence.py.
    look_multiples: tuple[int, ...] = (1, 2, 4)  # of the first count at which it may pass
    extended_probe_s: int = 20  # the later looks lie within this
    step_down_shares: tuple[float, ...] = (0.03, 0.05, 0.08, 0.15, 0.25, 0.4)
    revision_factor: float = 1.05  # a pass that moves the rate this far gets another probe
    least_patience_s: int = 10  # a proof this short may always overrun the budget
    longest_overrun_s: int = 60  # of the budget, by all longer proofs together
    drift_distance: float = 0.25  # a farther estimate says more of the simulation than the machine
    drift_deviations: float = 1.5  # of margin
    drift_within_headroom: float = 0.04  # the part of that margin which headroom already covers
    most_drift_margin: float = 0.3
    burst_targets: int = 5  # a burst lasts this many times the latency bound
    recovery_bursts: int = 30  # recovery is watched for this many times its length
    recovery_requests: int = 1_000_000
    # Scoring.
    early_fail_rows: tuple[int, ...] = (128, 512, 2048, 8192, 32768)
    batched_rows: int = 5000
    most_scored_at_once: int = 32  # for a model that is scored under load
    moved_rows_share: float = 0.1  # with no metric, batching is wrong when this many rows ...
    moved_length_share: float = 0.25  # ... move by this share of their length
    example_tolerance: float = 0.05  # of an answer's length: a new build rounds otherwise


class SearchPolicy(Record):
    # The budget. A GPU's clocks fall as it heats up, so a winner there holds its rate for longer.
    most_reserved_share: float = 0.45  # of the budget, for confirming
    probes_to_confirm: int = 2  # on average
    least_setup_s: float = 2.0
    shortest_probe_s: float = 2.0
    gpu_hold_s: float = 60.0
    most_hold_share: float = 0.15  # of the budget
    # The search by forecast.
    simulated_requests: int = 5000
    miss_factor: float = 1.25  # a forecast that is out by this much has missed
    unlike_factor: int = 3  # lone requests this far apart show that knobs change a batch's time ...
    unlike_ms: float = 2.0  # ... beyond this much
    grid_values: tuple[int, ...] = (32, 3, 8, 3)  # the most of each simulated knob
    proposals: int = 8  # of Optuna's, forecast for each choice
    equal_factor: float = 1.02  # forecasts this close are equal
    forecast_tests: int = 2  # trials that test the forecasts before the search ends
    line_values: int = 6  # tried along one knob
    patience_trials: int = 4  # without a gain, when forecasts miss
    # The search by measurement alone, and Optuna's part in both.
    coarse_values: tuple[int, ...] = (6, 3, 6, 3)  # the most of each simulated knob
    setting_values: int = 4
    climb_patience_trials: int = 3  # without a gain
    startup_trials: int = 4  # before TPE models the results
    most_draws: int = 60  # for one choice


MEASURE, SEARCH = MeasurePolicy(), SearchPolicy()
