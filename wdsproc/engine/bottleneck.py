"""One sentence on what limited a run. The stages overlap, so the busiest of them sets the pace."""

from collections.abc import Mapping

_ADVICE = {
    "read": "Reading the input limited this run, so faster storage or more workers would speed it up.",
    "reuse": "Finding and copying earlier results limited this run, so more workers would speed it up.",
    "decode": "Decoding the samples limited this run, so more CPU cores would speed it up.",
    "write": "Writing the output limited this run, so faster storage or a shorter `keep` would speed it up.",
}


def describe_bottleneck(stage_seconds: Mapping[str, float], seconds: float, n_workers: int, n_threads: int) -> str:
    """`stage_seconds` are summed over all workers, which have `n_threads` decoding threads together."""
    busy = {stage: stage_seconds.get(stage, 0.0) / n_workers for stage in ("read", "reuse", "write", "publish")}
    busy["write"] = max(busy["write"], busy.pop("publish"))
    busy["decode"] = stage_seconds.get("decode", 0.0) / n_threads
    by_step = {stage.removeprefix("encode "): it for stage, it in stage_seconds.items() if stage.startswith("encode ")}
    busy["encode"] = sum(by_step.values()) / n_workers  # The steps take turns on one device.
    busiest = max(busy, key=lambda stage: busy[stage])
    loading = stage_seconds.get("load models", 0.0) / n_workers
    if loading > seconds / 2:
        return "Most of the time went to loading the models, which a longer run would not notice."
    if busy[busiest] < (seconds - loading) / 3:
        return "Most of the time went to starting up and planning, and no stage was kept busy."
    if busiest == "encode":
        slowest = max(by_step, key=lambda step: by_step[step])
        return f"Computing the step {slowest} limited this run, so faster or more devices would speed it up."
    return _ADVICE[busiest]
