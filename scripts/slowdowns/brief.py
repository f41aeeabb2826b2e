"""mlbench without its runs for drift, late peaks and epochs, which double the time of a trial."""

import sys
from unittest import mock

from mlbench.engine.probing import Prober
from mlbench.engine.whole_run import WholeRun
from mlbench.main import main

if __name__ == "__main__":
    with mock.patch.object(WholeRun, "complete"), mock.patch.object(Prober, "_examine"):
        sys.exit(main())
