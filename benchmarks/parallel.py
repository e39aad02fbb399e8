"""What each rank of a split model holds, how fast it runs, and the shared-memory all-reduce against gloo's.

python benchmarks/parallel.py HuggingFaceTB/SmolLM2-135M-Instruct --quantization int8
"""

import argparse
import os
import statistics
import tempfile
import time
from contextlib import closing
from pathlib import Path

import torch
import torch.multiprocessing

from treadle_engine.generation.engine import Engine
from treadle_engine.options import EngineOptions
from treadle_engine.parallel.launch import SHARED_BYTES, LocalRanks
from treadle_engine.parallel.model import ShardedModel
from treadle_engine.sharding.backends import NativeRank
from treadle_engine.sharding.group import ParallelGroup, init_stage_group
from treadle_engine.sharding.rank import RankInfo
from treadle_engine.speed import measure_speeds

SIZES = ((1, 576), (1, 4096), (16, 4096), (512, 4096))
WAYS = ({}, {"tensor_parallel": 2}, {"pipeline_parallel": 2}, {"tensor_parallel": 2, "expert_parallel": True})


def time_sums(rank: int, folder: str) -> None:
    os.environ.update(TREADLE_THREADS="1", GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    place = RankInfo(rank, 2, 2, f"file://{folder}/store", os.open(f"{folder}/shared", os.O_RDWR))
    stage, backend = init_stage_group(place), NativeRank()
    group = ParallelGroup(place, backend)
    for rows, width in SIZES:
        out, x = backend.buffer(rows, width), backend.buffer(rows, width).fill_(rank + 1)
        shared = backend.record(lambda _: group.all_reduce(out, x), rows)  # noqa: B023 (called at once)
        medians = []
        for name in ("shared", "gloo"):
            times = []
            for _ in range(300 if rows < 100 else 20):
                start = time.perf_counter()
                shared(rows) if name == "shared" else torch.distributed.all_reduce(x.zero_(), group=stage)
                times.append(time.perf_counter() - start)
            medians.append(statistics.median(times) * 1e6)
        assert (out == 3).all()
        if rank == 0:
            ours, gloo = medians
            print(f"all-reduce {rows:3} x {width:4}: shared {ours:7.1f} us, gloo {gloo:7.1f} us, {gloo / ours:.0f}x")


def resident_mib(pid: int) -> int:
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") >> 20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--quantization")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        Path(folder, "shared").write_bytes(bytes(2 * SHARED_BYTES))
        torch.multiprocessing.spawn(time_sums, (folder,), nprocs=2)  # type: ignore[attr-defined, no-untyped-call]
    sparse = False
    for way in WAYS:
        if "expert_parallel" in way and not sparse:
            continue
        options = EngineOptions(quantization=args.quantization, speculation="off", **way)  # type: ignore[arg-type]
        with closing(Engine(args.model, options)) as engine:
            speeds, model, sparse = measure_speeds(engine), engine.model, bool(engine.expert_tokens)
            weights, pids = [model.weights], [os.getpid()]
            if isinstance(model, ShardedModel) and isinstance(model.ranks.launched, LocalRanks):
                weights = [holding.weights for holding in model.shard_infos]
                pids = [process.pid for process in model.ranks.launched.processes.values()]
            print(
                f"{', '.join(way) or 'one process'}: weights {[one.stored_bytes >> 20 for one in weights]} MiB, "
                f"resident {list(map(resident_mib, pids))} MiB; tokens a second: decode {speeds.decode:.0f}, "
                f"16 streams {speeds.batch:.0f}, prefill {speeds.prefill:.0f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
