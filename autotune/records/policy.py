"""The thresholds of measuring and searching. Each run stores the values that it went by.

A name's last word is its unit: `_s` is seconds, `_share` a fraction of 1, `_factor` a multiplier,
`_distance` the log of a ratio, `_bounds` multiples of the latency bound, and a plural a count.
Where no comment gives a source, a value is a judgement, and its evidence is the benchmarks in
docs/results.md and the tests on the virtual bench. Run both again after changing one.
"""

from autotune.records.base import Record


class MeasurePolicy(Record):
    # Warm-up. TorchScript optimises over its first calls, and GPU libraries load kernels then.
    fewest_first_calls: int = 3  # each instance gets at least this many lone requests
    most_first_calls: int = 10  # each instance gets this many, if there is time
    first_calls_s: float = 5.0  # after this long, the fewest calls are enough
    batch_sizes_s: float = 10.0  # the time to run every batch size; the rest wait for a probe
    batch_sizes_overrun_factor: int = 3  # running them stops at this many times batch_sizes_s
    lead_in_share: float = 0.05  # at most this share of a probe's requests go first, unjudged
    lead_in_s: float = 0.25  # that lead-in lasts at most this long, or lead_in_bounds if more
    lead_in_bounds: int = 3  # the longest lead-in under a long latency bound
    # Calibration of the simulation.
    lone_requests_s: float = 0.25  # lone requests are timed for about this long
    contention_rounds: int = 3  # instances must take turns this often to count as contending
    contending_factor: float = 1.5  # instances that slow each other less count as simply slower
    most_jitter: float = 1.0  # caps the simulated deviation of a batch's time, as a share of it
    busy_client_share: float = 0.8  # a ramp that uses this much of a core is client-limited
    ramp_gain_factor: float = 1.15  # a ramp's rate must rise by this much to count as a gain
    ramp_latency_factor: int = 3  # a ramp ends at this many times the latency bound
    simulated_requests: int = 30_000  # the length of a simulation that estimates a limit
    like_load_share: float = 0.2  # probes whose rates are this close have comparable batch times
    # Load. On a busy host, Triton's HTTP front end has lost answers when 290 were ready at once.
    most_in_flight: int = 256  # a closed loop keeps to this many requests, where a batch allows
    most_early_connections: int = 500  # opened for a probe before it begins
    tolerated_error_share: float = 0.02  # this many failed requests are misses; more is a crash
    error_chance: float = 0.001  # unless chance gives so many more often than this
    # A probe's size. A span is the least that it lasts: in seconds, and in latency bounds.
    brief_span: tuple[float, int] = (1.2, 12)  # for a probe that only serves a replay
    search_span: tuple[float, int] = (2, 30)  # for any other search probe
    confirm_span: tuple[float, int] = (5, 50)  # for a confirming probe
    fewest_requests: int = 20  # no probe has fewer
    fewest_brief_requests: int = 120  # a brief probe wants this many, enough for a replay
    most_spanning_requests: int = 50_000  # a probe grows no further to span a long latency bound
    most_requests: int = 5_000_000  # no probe has more, since the generator holds them in memory
    mixed_traffic_factor: float = 1.1  # extra requests, when only some of them count for a bound
    hopeless_factor: int = 8  # a search probe ends at this many times the allowed misses
    fewest_hopeless_misses: int = 10  # it does not end on fewer misses than this
    most_hopeless_share: float = 0.6  # it always ends once this share of its requests has missed
    patience_factor: int = 3  # a probe at a low rate may take this many times its allotted time
    # The search for a config's limit.
    probe_budget_share: float = 1 / 30  # one search probe may take this much of the budget
    least_allotted_s: float = 2.0  # it may take this long, however small the budget
    losing_share: float = 0.7  # a probe under this share of the rate to beat is a losing one
    losing_probe_s: float = 1.5  # a losing probe lasts at most this long
    ramp_shortfall_factor: float = 1.35  # the first probe's rate is at most this times the ramp's
    unsimulated_start_share: float = 0.8  # with no simulation, it is this share of the ramp's
    hopeless_start_share: float = 0.25  # with a simulated limit of 0, it is this share
    unsimulated_probe_lengths: int = 3  # if unsimulated, all probes get this many probes' time
    trusted_distance: float = 0.15  # an estimate this near to its probe's rate is trusted
    most_trusted_distance: float = 0.4  # an unsteady machine widens trusted_distance up to this
    aim_share: float = 0.96  # a probe aims at this share of an estimate, so as to run to its end
    lucky_share: float = 0.9  # a pass whose estimate is under this share of its rate was luck
    raise_factor: float = 1.4  # raises a rate that met the target, while none has missed
    back_off_shares: tuple[float, ...] = (0.8, 0.5)  # rate kept after a first or a later miss
    tight_bracket_factor: float = 1.08  # a pass and a miss this close end the probing
    bracket_deviations: float = 1.5  # so do two within this many standard errors of a rate
    close_race_shares: tuple[float, ...] = (0.99, 1.06)  # of the rate to beat: probe again inside
    exploring_probes: int = 3  # until it has had this many, even a loser's estimate is followed
    hopeless_probes: int = 2  # with no pass, this many estimates of 0 in a row end the probing
    most_probes: int = 8  # the search for one config's limit ends after this many
    simulation_error_share: float = 0.015  # a limit's interval allows this for the simulation
    extrapolation_error_share: float = 0.25  # it also allows this much of an estimate's distance
    # Speed, and a visit in a comparison.
    speed_reading_s: float = 0.25  # each of the two loops that read a speed lasts at least this
    watch_reading_s: float = 8.0  # a reading that is taken to learn the drift lasts about this
    # The soak.
    soak_hopeless_factor: int = 3  # it ends early at this many times the misses that are allowed
    soak_step_shares: tuple[float, ...] = (0.07, 0.2, 0.35, 0.5)  # the least cut after each miss
    late_soak_step_share: float = 0.25  # the least cut once the budget has ended
    late_soaks: int = 2  # at most this many attempts begin after the budget has ended
    telling_step_share: float = 0.15  # if misses do not fall after such a cut, no rate will do
    stall_latencies: int = 2  # a silence is a stall when it lasts this many median latencies
    stall_bound_share: float = 0.5  # and this much of the latency bound
    even_period_share: float = 0.2  # stalls are periodic if their intervals are this near alike
    decay_share: float = 0.04  # a model decays if it slows by more than this
    decay_deviations: int = 3  # and by so many times what drift and chance do to its speed
    growth_mb: float = 16.0  # memory has grown if by more than this, and than growth_share
    growth_share: float = 0.05  # of what it was; buffers for connections take less
    regrowth_share: float = 0.25  # then this much more load must show this much of that rate
    one_growth_share: float = 0.25  # growth beyond this is named even if it stops
    # Confirmation, drift and the burst. A pass needs MLPerf's count: see load/evidence.py.
    look_multiples: tuple[int, ...] = (1, 2, 4)  # a probe may pass at these times its least size
    extended_probe_s: int = 20  # a probe is extended to those sizes only up to this long
    step_down_shares: tuple[float, ...] = (0.03, 0.05, 0.08, 0.15, 0.25, 0.4)  # cut on each miss
    most_steps_at_once: int = 3  # an estimate may lower the rate by this many steps in one go
    provable_share: float = 0.6  # a step down aims for this share of the misses that a pass allows
    revision_factor: float = 1.05  # a pass is repeated if the rate to try has fallen by this
    repeat_time_factor: int = 2  # a pass is repeated only with this many times its length left
    least_patience_s: int = 10  # a proof this short may always overrun the budget
    longest_overrun_s: int = 60  # all longer proofs together may overrun the budget by this
    drift_confidence: float = 0.9  # headroom allows for the drift's upper bound at this level
    drift_deviations: float = 8.0  # it widens by this many times that bound: see method.md
    drift_within_headroom: float = 0.16  # this share is taken off, as headroom already covers it
    most_drift_margin: float = 0.35  # headroom widens by no more than this, as the log of a ratio
    burst_targets: int = 5  # a burst lasts at least this many times the latency bound
    shortest_burst_s: float = 1.0  # no burst is shorter
    least_recovery_bursts: int = 2  # recovery is watched for at least this many burst lengths
    recovery_bursts: int = 30  # it is watched for this many, if there is time
    recovery_requests: int = 1_000_000  # watching it ends after this many
    # Scoring.
    min_rows: int = 5000  # of a larger set; a sound variant passes a bar of 1% on fewer
    more_rows_budget_share: float = 0.2  # a variant that is undecided may take this for more rows
    early_fail_rows: tuple[int, ...] = (128, 512, 2048, 8192, 32768)  # stop if it surely fails
    early_fail_prompts: tuple[int, ...] = (16, 32)  # also, for an LLM, whose rows are slow
    batched_rows: int = 5000  # at most this many are scored again in real batches
    brief_batched_rows: int = 256  # the search tries so many, and leaves the rest to confirmation
    rising_rows_share: float = 0.25  # of those rows, sent at rising concurrency, the rest at full
    rising_rows_factor: int = 8  # none are, with fewer rows than this times the full concurrency
    rescoring_load_divisor: int = 3  # divides the concurrency of a baseline's self-comparison
    rescored_share: float = 0.25  # of the rows, which may show that comparison to be needless
    nil_floor_share: float = 0.1  # it is, if their divergence is under this share of the bar
    most_scored_at_once: int = 32  # requests in flight, for a model that is scored under load
    moved_length_share: float = 0.25  # an answer that changes by this much of its norm has moved
    least_moved_share: float = 0.02  # or by this much, if that is more than rows differ by
    moved_rows_share: float = 0.1  # an output is wrong when more rows move
    ruined_drift_share: float = 0.5  # or when all its rows together change by more of their norm
    telling_share: float = 0.02  # it is in doubt when more rows move: twice the usual bar
    repeated_rows: int = 16  # are sent twice, to find outputs that the baseline does not repeat
    changed_values_share: float = 0.15  # of an output's integers: more are a doubt
    fewest_changed_values: int = 5  # fewer may be rounding, however sparse the output is
    most_columns: int = 32  # along a last axis of up to so many, each may have a scale of its own
    constant_loss_share: float = 0.5  # a variant may not lose more of what a constant answer loses
    collapse_share: float = 0.5  # a class has collapsed if no more of it is still found
    miss_chance: float = 0.04  # a fault that is missed less often counts as seen; 5% is promised
    rarest_fault_share: float = 0.002  # an unbounded error needs no more rows than would show this
    chance_deviations: float = 3.0  # a baseline must beat shuffled labels by so many
    chance_test_rows: int = 100  # if it has so many rows; fewer can pass no variant at a usual bar
    chance_overlap_share: float = 0.05  # spans and boxes score this by chance, at most
    rehearsal_s: float = 5.0  # `check` scores the baseline for about this long
    example_tolerance: float = 0.05  # an export's answer may differ by this share of its norm
    # Warnings. Each is given when a figure is beyond its threshold.
    suspect_accuracy_share: float = 0.1  # a baseline that scores less may have wrong labels
    buffered_chunk_tokens: float = 1.5  # larger chunks hide the gaps between tokens
    idle_gpu_share: float = 0.5  # a GPU that is less busy was not the bottleneck
    notable_lag_share: float = 0.1  # of the latency bound, taken by the generator's own lag
    notable_widening_share: float = 0.05  # of the rate, added to the headroom for drift
    notable_cache_gap_share: float = 0.05  # of the requests, between cache hits and stated repeats


class SearchPolicy(Record):
    # The budget. A GPU's clocks fall as it heats up, which takes about as long as a soak.
    most_reserved_share: float = 0.6  # at most this much is kept to compare, soak and confirm
    new_variant_reserve_share: float = 0.5  # a variant's first trial need leave only this of that
    probes_to_confirm: int = 2  # time is kept for this many, for each trial to confirm
    deployed_confirmations: int = 5  # a deployed model is given the time of this many
    least_setup_s: float = 2.0  # at least this is kept to load and warm each config
    shortest_probe_s: float = 2.0  # a confirming probe is allotted at least this
    soak_s: float = 60.0  # a soak lasts this long, unless the study says otherwise
    most_soak_share: float = 0.25  # it then takes at most this much of the budget
    scoring_sample_s: float = 0.3  # rows are timed for this long, to tell what scoring will take
    warm_up_rows: int = 75  # a warm-up is expected to take as long as scoring so many rows
    most_warm_up_bounds: int = 10  # and at most this long
    # The comparison.
    most_finalists: int = 7  # the baseline and the reference included
    most_rivals: int = 2  # configs off the front that may yet beat the leader
    rival_deviations: int = 3  # a rival trails by less than this times the drift, plus rival_share
    rival_share: float = 0.04  # about the error of a limit from the search
    fewest_rounds: int = 2  # nobody is dropped before these have been made
    settled_share: float = 0.1  # rounds end once the gain's interval is within this of it
    visit_error_share: float = 0.025  # the least deviation of one visit's limit to assume
    round_drift_share: float = 0.5  # of the drift, assumed to be left between visits in one round
    assumed_freedom: int = 4  # those two assumptions weigh as much as this many rounds
    lasting_error_factor: float = 1.5  # or within this times the error that no round lessens
    doubt_share: float = 0.03  # the leader is watched while doubt of the drift costs this much
    most_watches: int = 6  # but for no more readings than this
    watches_per_phase: int = 4  # so many say as much of the usual speed as the search, or rounds
    own_fault_share: float = 0.25  # a soak that steps down further is put down to its config
    give_way_share: float = 0.8  # a soak steps down to no less of what the runner-up should carry
    lasting_share: float = 0.5  # a soak that ends under this much of its first rate voids a limit
    least_rate_noise_share: float = 0.05  # two runs' rates that are this close are the same
    machine_deviations: int = 6  # times the drift: a larger fall is not put down to the machine
    compute_bound_share: float = 0.8  # a limit this near to a config's speed is set by compute
    # The search. A deviation is that of a log limit, from what the prior leaves out.
    simulated_requests: int = 5000  # the length of the simulation behind a forecast
    simulated_deviations: dict[str, float] = {
        "batch": 0.03,
        "delay": 0.005,
        "instances": 0.1,
        "setting": 0.35,
        "together": 0.01,
    }
    flat_deviations: dict[str, float] = {
        "batch": 0.3,
        "delay": 0.02,
        "instances": 0.25,
        "setting": 0.35,
        "variant": 0.5,
        "together": 0.03,
    }
    earlier_run_deviation: float = 0.3  # of the machine's speed, or the target, since then
    optimism_deviations: float = 1.0  # a config is tried if this much luck puts it on the front
    lead_deviations: float = 0.5  # a config must promise to lead by this many times the drift
    least_limit_share: float = 0.05  # of the best; a lower limit, or none, is modelled as this
    miss_factor: float = 1.25  # a forecast that is out by this much has missed
    excused_deviations: int = 2  # this many times the drift is excused in a forecast's error
    equal_factor: float = 1.02  # a forecast must be this much higher to beat a simpler config's
    llm_gain_factor: float = 1.07  # and an LLM's this much, since its trial takes minutes
    telling_load_failures: int = 2  # after so many at one instance count, fewer are tried first
    forecast_tests: int = 2  # the search ends after this many in a row gave no gain, as forecast
    mixes: int = 5  # of an int8 variant that fails its bar, each tried if the last has failed
    patience_trials: int = 8  # it ends after this many in a row gave no gain, whatever was forecast
    grid_values: tuple[int, ...] = (32, 3, 8, 3)  # the most of each simulated knob to forecast
    flat_grid_values: tuple[int, ...] = (6, 3, 6, 3)  # the same, where there is no simulation
    setting_values: int = 4  # at most this many of each numeric setting are tried
    modelled_values: int = 8  # or this many of a setting that is simulated
    setting_combinations: int = 128  # at most this many are forecast on each config of the front
    remembered_runs: int = 5  # a run starts from so many earlier ones, so failures are retried


MEASURE, SEARCH = MeasurePolicy(), SearchPolicy()
