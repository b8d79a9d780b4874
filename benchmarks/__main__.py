"""Times every case on the devices present, and writes JSON, a table and charts."""

import argparse
import json
import os
import platform
import re
import shutil
import subprocess
import sys
import traceback
from pathlib import Path

import torch

from benchmarks import peers, report
from benchmarks.cases import (
    awkward,
    clouds,
    compat,
    data_dependence,
    float64_model,
    frame,
    models,
    neighborhoods,
    reductions,
    scatters,
    training,
)
from benchmarks.measure.forward import Record, judge, measure
from benchmarks.measure.training import measure_model, measure_training, measure_under_patch

# Each source of cases, and how they are measured.
SUITES = {
    "cuda": [
        (reductions.cuda_cases, measure),
        (scatters.cuda_cases, measure),
        (clouds.cuda_cases, measure),
        (compat.cuda_forward_cases, measure),
        (neighborhoods.cuda_cases, measure),
        (frame.cuda_cases, frame.measure_frame),
        (training.cuda_cases, measure_training),
        (compat.cuda_cases, measure_training),
        (models.cases, measure_model),
        (data_dependence.cases, data_dependence.measure_on_data),
    ],
    "cpu": [
        (reductions.cpu_cases, measure),
        (awkward.cpu_cases, measure),
        (clouds.cpu_cases, measure),
        (training.cpu_forward_cases, measure),
        (neighborhoods.cpu_cases, measure),
        (frame.cpu_cases, frame.measure_frame),
        (training.cpu_cases, measure_training),
        (compat.cpu_cases, measure_training),
    ],
}
if peers.is_installed("torch_geometric"):
    from benchmarks.cases import pyg_models

    SUITES["cuda"].append((pyg_models.cases, measure_under_patch))
if shutil.which("ncu"):
    SUITES["cuda"].append((float64_model.cases, float64_model.measure_float64))


def hardware(device: str) -> str:
    if device == "cuda":
        return torch.cuda.get_device_name()
    names = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{names[0] if names else platform.machine()}, {torch.ops.reduce._instruction_set()}"


def commit() -> str:
    command = ["git", "describe", "--always", "--dirty"]
    return subprocess.run(command, capture_output=True, text=True).stdout.strip() or "unknown"


def main() -> None:
    present = ["cuda", "cpu"] if torch.cuda.is_available() else ["cpu"]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", default="", help="a regular expression for case names")
    parser.add_argument("--device", choices=present, help="default: each one present")
    parser.add_argument("--skip-peer", action="append", default=[], help="such as: compile, all")
    parser.add_argument("--commit", help="for a copy of the tree without its history")
    parser.add_argument("--out", type=Path, default=Path("build/benchmarks"))
    options = parser.parse_args()

    cores = len(os.sched_getaffinity(0))
    chosen = [
        (device, case, method)
        for device in ([options.device] if options.device else present)
        for suite, method in SUITES[device]
        for case in suite()
        if re.search(options.only, case.name) and (case.threads or 1) <= cores
    ]
    if not chosen:
        parser.error(f"--only {options.only!r} matches no case")
    revision = options.commit or commit()
    records: list[Record] = []
    failures = 0
    options.out.mkdir(parents=True, exist_ok=True)
    for number, (device, case, method) in enumerate(chosen, 1):
        torch.set_num_threads(case.threads or cores)
        try:
            record = method(case, device, options.skip_peer)
        except float64_model.NoCountersError as reason:
            print(f"{device} {case.name} is left out: {reason}", flush=True)
            continue
        except Exception:
            failures += 1
            # One wrong result, or a lack of memory, should not cost the rest of a long run.
            print(f"{device} {case.name} failed:\n{traceback.format_exc()}", flush=True)
            continue
        record["targets"] = judge(case, record, records)
        record |= {"hardware": hardware(device), "torch": torch.__version__, "commit": revision}
        records.append(record)
        row, verdicts = report.table_row(record), report.verdicts_of(record)
        print(f"[{number}/{len(chosen)}] {device} {row} {verdicts}", flush=True)
        lines = ",\n".join(json.dumps(r, ensure_ascii=False) for r in records)
        (options.out / "results.json").write_text(f"[\n{lines}\n]\n")
        if device == "cuda":
            torch.cuda.empty_cache()
    report.write(records, options.out)
    print(f"Times are in microseconds. Results are in {options.out}.")
    if failures:
        sys.exit(f"{failures} of {len(chosen)} cases failed.")


if __name__ == "__main__":
    main()
