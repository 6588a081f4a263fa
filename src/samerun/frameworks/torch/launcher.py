"""torchrun, but it ends with its workers' exit status, where torchrun has a traceback and status 1 for everything."""

import sys

from torch.distributed import run
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError


def main() -> int:
    try:
        run.run(run.parse_args(sys.argv[1:]))
    except ChildFailedError as error:
        return 1 if any(failure.exitcode == 1 for failure in error.failures.values()) else 2
    except SignalException:  # it has passed the signal on, and the workers have saved
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main())
