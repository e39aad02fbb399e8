"""How a rank of `LocalRanks` begins and ends. It imports torch only once it is bound and watching its parent."""

import json
import os
import shutil
import sys
import threading
import time
from multiprocessing.connection import Connection

WATCH_SECONDS = 0.2


def main() -> None:
    parent, folder, cpus, descriptor, rank_info = json.loads(sys.argv[1])

    def exit_with_parent() -> None:
        while os.getppid() == parent:
            time.sleep(WATCH_SECONDS)
        shutil.rmtree(folder, ignore_errors=True)
        os._exit(0)

    if cpus:
        os.sched_setaffinity(0, cpus)
    threading.Thread(target=exit_with_parent, daemon=True).start()
    from treadle_engine.parallel.worker import serve
    from treadle_engine.sharding.rank import RankInfo

    serve(Connection(descriptor), RankInfo(*rank_info))
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)  # gloo's own shutdown would wait for ranks that may be gone


if __name__ == "__main__":
    main()
