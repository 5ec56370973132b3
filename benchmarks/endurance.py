"""A batch job's memory from 1,000 to 10,000 rows, and its output after twenty kills. Tiny models, on any device.

python -m benchmarks.endurance
"""

import argparse
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

from benchmarks import harness
from benchmarks.harness import Figures


def memory_side(args: argparse.Namespace) -> Figures:
    import zoo
    from tests.support.tiny import HYBRID, picture, write_checkpoint

    figures = harness.jax_setting()

    def rows() -> Iterator[dict[str, Any]]:
        for number in range(1, 10_001):
            if number in (1_000, 2_500, 5_000, 7_500, 10_000):
                figures[f"resident memory at row {number:,}, MB"] = psutil.Process().memory_info().rss / 1e6
            images = [picture(64, 64, number)] if number % 10 == 0 else None
            yield {"prompt": f"Row {number:05}", "images": images, "max_new_tokens": 1 + number % 8, "note": "x" * 2000}

    with tempfile.TemporaryDirectory() as folder:
        model = zoo.load(write_checkpoint(HYBRID, Path(folder, "model")))
        summary = model.run_job(rows(), Path(folder, "out.jsonl"), temperature=1.0)
    return figures | {"rows answered": summary.answered, "seconds": summary.seconds}


def kills_side(args: argparse.Namespace) -> Figures:
    from tests.support.jobs import questions, write_rows
    from tests.support.tiny import DENSE, write_checkpoint

    rng = random.Random(args.seed)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        model, rows = write_checkpoint(DENSE, folder / "model"), write_rows(folder / "in.jsonl", questions(2_000))
        calm, killed = folder / "calm.jsonl", folder / "killed.jsonl"

        def start(output: Path, lines: int) -> tuple[subprocess.Popen[bytes], float]:
            """The command, once its output has this many lines, and the processor time it took to get there."""
            flags = ["--temperature=1", f"--compilation-cache={folder / 'programs'}"]
            process = subprocess.Popen([sys.executable, "-m", "zoo", "batch", model, rows, output, *flags])
            while process.poll() is None and lines_in(output) < lines:
                time.sleep(0.01)
            return process, sum(psutil.Process(process.pid).cpu_times()[:2]) if process.poll() is None else 0.0

        process, cold = start(calm, 1)
        process.wait()
        restarts, reached, landed = [], [], 0
        for kill in range(args.kills):
            # One kill in four comes while the command is starting, and the others while it is writing.
            early = kill % 4 == 3
            process, seconds = start(killed, 0 if early else lines_in(killed) + rng.randint(1, 100))
            restarts += [] if early else [seconds]
            time.sleep(rng.uniform(0, restarts[-1] if early else 0.03))
            process.kill()
            landed += process.wait() < 0
            reached.append(lines_in(killed))
        return {
            "kills that found the job running": landed,
            "rows saved after each": " ".join(map(str, reached)),
            "last exit status": start(killed, 0)[0].wait(),
            "same bytes as the undisturbed output": killed.read_bytes() == calm.read_bytes(),
            "first start, to the first result, CPU s": cold,
            "restart, to up to 100 results, median, CPU s": sorted(restarts)[len(restarts) // 2],
        }


def lines_in(path: Path) -> int:
    return path.read_bytes().count(b"\n") if path.exists() else 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    harness.compare(parser, {"memory": memory_side, "kills": kills_side})
