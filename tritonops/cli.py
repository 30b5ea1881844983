"""The command line: check, tune and bench."""

import argparse
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import torch

from tritonops.runtime.compat import INTERPRETED

# Each command imports what it needs: pandas and matplotlib take a second.


def _path(text: str) -> Path:
    return Path(text).expanduser()


def _check(_: argparse.Namespace) -> int:
    if not torch.cuda.is_available() and not INTERPRETED:  # Triton reads the setting at import
        return subprocess.call([sys.executable, "-m", "tritonops", "check"], env=os.environ | {"TRITON_INTERPRET": "1"})
    from tritonops.check import check

    return 0 if check() else 1


def _tune(options: argparse.Namespace) -> int:
    import pandas as pd

    from tritonops.bench import report, timing
    from tritonops.runtime.tables import user_table
    from tritonops.tuning import sweep

    if options.out:
        options.out.mkdir(parents=True, exist_ok=True)
    trials = sweep.tune(options.workloads, (), {}, options.budget, options.table, options.again, options.filter)
    chosen = [trial for trial in trials if trial.verdict == "chosen"]
    faster = sum(not trial.default for trial in chosen)
    print(f"Tuned {len(chosen)} shape classes; {faster} got a faster config. Table: {options.table or user_table()}")
    if options.out and trials:
        report.write_csv(pd.DataFrame(trials), options.out / "trials.csv")
        report.plot_landscape(pd.DataFrame(trials), options.out, timing.stamp())
    wrong = [trial for trial in trials if trial.verdict == "wrong"]
    for trial in wrong:
        print(f"Wrong result, not used: {trial.kernel} on {trial.shape_class} with {trial.config}", file=sys.stderr)
    return 1 if wrong else 0


def _bench(options: argparse.Namespace) -> int:
    import pandas as pd

    from tritonops.bench import measure, report, timing, workloads

    providers = list(dict.fromkeys(["tritonops", *filter(None, options.against.split(","))]))
    if unknown := set(providers) - measure.PROVIDERS.keys():
        raise ValueError(f"--against takes {', '.join(list(measure.PROVIDERS)[1:])}; got {min(unknown)!r}")
    rows = workloads.read_rows(options.workloads, options.filter)
    timing.require_gpu("A benchmark")
    options.out.mkdir(parents=True, exist_ok=True)
    # A worker holds up to about 5 GB while it checks a row.
    room = min(len(os.sched_getaffinity(0)) - 1, torch.cuda.mem_get_info()[0] // (5 << 30))
    records = []
    try:
        for record in measure.measure(rows, providers, options.workers or max(room, 1)):
            records.append(record)
    finally:
        if records:  # also after Ctrl-C
            report.write_csv(pd.DataFrame(records), options.out / "results.csv")
    print(report.summary_text(pd.DataFrame(records)))
    report.plot_results(pd.DataFrame(records), options.out)
    print(f"Wrote results.csv and plots to {options.out}")
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("tritonops", description="Fast spatial operators for PyTorch.")
    commands = parser.add_subparsers(required=True, metavar="command")
    commands.add_parser("check", help="run every op against a float64 reference").set_defaults(run=_check)
    tune = commands.add_parser("tune", help="sweep kernel configs for this GPU")
    bench = commands.add_parser("bench", help="time workloads against torch and cuDNN")
    for command, run in ((tune, _tune), (bench, _bench)):
        command.add_argument("workloads", nargs="+", type=_path, help="JSON Lines files of calls")
        command.add_argument("--filter", default="", metavar="REGEX", help='on each row\'s "name variant mode family"')
        command.set_defaults(run=run)
    tune.add_argument("--budget", type=float, metavar="SECONDS", help="stop then; the next run goes on from there")
    tune.add_argument("--table", type=_path, help="where to record (default: the user's table)")
    tune.add_argument("--again", action="store_true", help="tune what the table has too, from the rule of thumb")
    tune.add_argument("--out", type=_path, help="a folder for every timing and the config landscape")
    others = "also: untuned, deterministic, backend_triton, backend_cudnn"
    bench.add_argument("--against", default="eager,compile,cudnn", help=others)
    bench.add_argument("--out", type=_path, default=Path("tritonops-report"), help="a folder for the CSV and the plots")
    bench.add_argument("--workers", type=int, help="processes that compile at once")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        return int(options.run(options))
    except (ValueError, RuntimeError, OSError) as error:
        print(f"tritonops: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("tritonops: interrupted; what was finished is saved", file=sys.stderr)
        return 130
