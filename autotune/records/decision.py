"""The choices that a run makes, each with the figures behind it."""

import math

from autotune.records.base import Record

# For each phase, its codes and their wording. Codes are stored and published, so only add.
WORDING = {
    "build": {
        "left_out": "leave out {variant}: {reason}",
        "over_budget": "take about {least_s} s, not {budget_s}: scoring alone takes {scoring_s} s",
        "warm_start": "start from {trials} trial(s) of earlier runs, the latest being run {run}",
    },
    "search": {
        "baseline": "measure the model as given: {config}",
        "taken_over": "taking over {config}, whose worker has gone",
        "opening": "measure {config}, as a starting point for the search",
        "forecast": "measure {config}, forecast to reach up to {predicted_rps} requests/s",
        "forecast_test": "measure {config}, to test its forecast of {predicted_rps} requests/s",
        "reference": "measure {config}, to tell the gain from serving knobs from the variant's",
        "rebuilt": "measure {config}, the leader's engine built for its own batch size",
        "dropped": "drop it, for its {failure}: {reason}",
        "converged": "stop searching: no untried config could join the front",
        "trials": "stop searching: budget.trials is used up",
        "minutes": "stop searching: the {seconds_left} s that are left are for confirming",
        "too_slow": "skip {count} config(s) of one variant: the best, {config}, would carry "
        "{optimistic_rps} requests/s at most, and the front takes more than {rate_to_beat}",
        "ruled_out": "skip {count} config(s), such as {config}: {by} failed ({failure})",
        "too_large": "skip {count} config(s), such as {config}, that would not fit in memory",
        "cannot_fit": "skip {count} config(s), such as {config}: {why}",
        # No run makes these, and stores hold them.
        "forecasts_miss": "measure {config} near the front, since the forecasts keep missing",
        "setting_varied": "measure {config}, which changes one setting of a config on the front",
        "climb": "measure {config}, the next step of a search by measurement alone",
    },
    "limit": {
        "first_rate": "probe {rps} requests/s; a ramp gave {ramp_rps}; must beat {rate_to_beat}",
        "close_race": "probe {rps} requests/s again, since {rate_to_beat} is too close to call",
        "settle_race": "probe {rps} requests/s, where a miss shows that it cannot join the front",
        "follow_estimate": "probe {rps} requests/s, just under the last probe's estimate",
        "back_off": "probe {rps} requests/s, since {missed_rps} missed the target",
        "raise_rate": "probe {rps} requests/s, since {met_rps} met the target",
        "bisect": "probe {rps} requests/s, between a pass at {met_rps} and a miss at {missed_rps}",
        "estimate_trusted": "stop probing: a replay of the probe puts the limit at {limit_rps}",
        "beaten": "stop probing: it missed at {missed_rps} requests/s; to beat: {rate_to_beat}",
        "bracketed": "stop probing: the limit lies between {met_rps} and {missed_rps} requests/s",
        "hopeless": "stop probing: no rate is likely to meet the target",
        "out_of_probes": "stop probing: {probes} probes are all that this config may have",
        "out_of_time": "stop probing: the next probe does not fit in the time",
    },
    "compare": {
        "leads": "it leads, {seconds} s into the run",
        "round": "compare trials {trials}, in round {round}",
        "visit": "its speed is {speed_rps} requests/s, and its limit {limit_rps}",
        "clear_loser": "compare it no more: it carries at most {share} of trial {leader}'s rate",
        "settled": "stop comparing after {rounds} round(s): trial {leader} leads",
        "no_time_to_compare": "stop comparing after {rounds} round(s): no more fit in the time",
        "watch": "read its speed again: doubt of the drift costs a share of {doubt} of the rate",
    },
    "confirm": {
        "confirm": "confirm it; a probe is allotted {share_s} s, and must hold for {hold_s} s",
        "below_limit": "try {rps} requests/s, which is its limit less a share of {headroom}",
        "step_down": "step down to {rps} requests/s, since {failed_rps} did not prove the target",
        "soak": "soak it at {rps} requests/s for {seconds} s",
        "soak_again": "soak it again at {rps} requests/s: a share of {missed_share} missed at "
        "{failed_rps}",
        "misses_stay": "stop soaking: as many missed at {rps} requests/s as at {failed_rps}",
        "give_way": "stop soaking: it missed at {failed_rps} requests/s, and at {rps} it would "
        "trail the runner-up",
        "out_of_soaks": "stop soaking: {attempts} attempts are all that it may have",
        "fresh_load": "load it anew: its speed fell from {first_rps} to {aged_rps} requests/s",
        # No run makes this, and stores hold it.
        "revised": "try {rps} requests/s, since the last probe moved the limit",
    },
    "finish": {
        "winner": "it wins by {pick}, at {rps} requests/s, on a front of {front_size}",
        "no_winner": "no config meets the study",
    },
}


class Decision(Record):
    """One choice that a run made, such as the next config or rate, with the figures behind it."""

    phase: str
    trial: int | None = None
    code: str
    figures: dict[str, int | float | str | None] = {}  # a rate to probe next is under "rps"

    @property
    def rps(self) -> float | None:
        """Return the request rate that this decision chose, or None if it chose none."""
        return rps if isinstance(rps := self.figures.get("rps"), int | float) else None

    @property
    def line(self) -> str:
        """Return the decision as a line for the log, led by its trial's number if it has one."""
        return str(self) if self.trial is None else f"trial {self.trial}: {self}"

    def __str__(self) -> str:
        shown = {k: f"{v:.5g}" if isinstance(v, float) else v for k, v in self.figures.items()}
        return WORDING[self.phase][self.code].format(**shown)


def decided(code: str, **figures: float | str | None) -> Decision:
    """Make the decision with that code. An infinite figure becomes None, which JSON can hold."""
    phase = next(phase for phase, codes in WORDING.items() if code in codes)
    finite = {name: None if value == math.inf else value for name, value in figures.items()}
    return Decision(phase=phase, code=code, figures=finite)
