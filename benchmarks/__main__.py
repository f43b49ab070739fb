"""Race Lamina against its peers, and print the results as Markdown tables."""

import argparse
import os
import tempfile
from pathlib import Path

import lamina as lm
from benchmarks import peak, race, report
from benchmarks.contestants import entrants
from benchmarks.options import choosing
from benchmarks.workloads import WORKLOADS
from lamina.backends.cpu import target


def measure(name: str, arguments: argparse.Namespace, peak_flops: float) -> report.Row:
    workload = WORKLOADS[name]
    with tempfile.TemporaryDirectory() as folder:
        os.environ["LAMINA_CACHE_DIR"] = folder
        contestants = entrants(workload, arguments.compile, Path(folder))
        _, cold = race.elsewhere(race.begin, contestants["Lamina"])
        peers = race.race(name, contestants, arguments.rounds)
        flops = race.elsewhere(peak.executed_flops, workload)
    ours, alone = peers.pop("Lamina"), peers.pop("One thread")
    share = flops / ours.seconds / peak_flops
    return report.Row(workload, ours, peers, cold, share, alone.seconds / ours.seconds)


def main() -> None:
    parser = choosing("benchmarks", __doc__, "workload", WORKLOADS)
    parser.add_argument("--compile", action="store_true", help="add torch.compile, which needs g++")
    parser.add_argument("--write", action="store_true", help="update docs/performance.md")
    arguments = parser.parse_args()
    if arguments.write and arguments.workloads:
        parser.error("--write replaces all figures, so it needs all workloads")
    race.set_environment()

    peak_flops, rows = race.elsewhere(peak.peak_flops), []
    machine = (
        f"Measured on {lm.get_num_threads()} cores of a `{target.host().cpu}` "
        f"(target `{target.current().name}`, FMA peak {peak_flops / 1e9:.0f} GFLOP/s), "
        f"with {report.versions()}."
    )
    for name in arguments.workloads or WORKLOADS:
        rows.append(measure(name, arguments, peak_flops))
        print(rows[-1].timing(), flush=True)
    text = f"{machine}\n\n{report.tables(rows)}"
    print(f"\n{text}")
    if arguments.write:
        report.publish("workloads", text)
        report.publish_headline(report.headline(rows))
        report.draw(rows)


if __name__ == "__main__":
    main()
