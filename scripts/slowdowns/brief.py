"""mlbench without its runs for late peaks and epochs, which lengthen each trial."""

import sys
from unittest import mock

from mlbench.engine.whole_run import WholeRun
from mlbench.main import main

if __name__ == "__main__":
    with mock.patch.object(WholeRun, "complete"):
        sys.exit(main())
