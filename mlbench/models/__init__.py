"""Plain modules that know nothing of measuring."""

from mlbench.core.releases import require_for_import

require_for_import(__name__)  # for `cast`, and for users who import a model themselves
