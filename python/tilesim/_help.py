"""The help of the options that pytest shares with `python -m tilesim` and `tilesim exec`."""

HELP = {
    "checks": "stop a kernel at its first error (raise), report errors and go on (warn), or skip "
    "the checks (off) (default: raise)",
    "require": "fail a launch unless its run proves that every schedule gives the same result "
    "(default: no proof is required)",
    "schedules": "if a launch is not proved deterministic, rerun it under N other schedules and "
    "compare the results (default: no reruns)",
    "devices": "the number of emulated devices (default: 1, unless the program configures more)",
    "autotune": "check all of an autotuner's configs, or only the first that compiles "
    "(default: all)",
    "baseline": "accept the findings that this file lists, and fail on any other error "
    "(default: accept none)",
    "update-baseline": "add this run's findings to the baseline, and remove the entries whose "
    "code no longer exists",
    "prune-baseline": "if this run passes, remove every entry of the baseline that it did not "
    "find; use it with all your tests and targets",
    "sarif": "write the findings that are not in the baseline to this file, as SARIF 2.1.0",
}
