# Copy this file to .github/workflows/, and put in your own install and training commands.
name: speed

on: pull_request

permissions:
  contents: read

jobs:
  speed:
    runs-on: ubuntu-latest
    timeout-minutes: 20
    steps:
      # This checks out the pull request merged into its base, so HEAD^1 is the base.
      - uses: actions/checkout@v4
        with:
          fetch-depth: 2
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      # The mlbench on PyPI is someone else's, so name your own copy by its path or its git URL.
      # Install a package of your own with -e.
      - name: Install
        run: pip install -r requirements.txt ./third_party/mlbench
      # It fails unless the step is shown to be at most 5% slower, and then names the lines to blame.
      - name: Gate
        run: >-
          python -m mlbench gate 'HEAD^1' --max-ratio 1.05 --format md measure.seconds=60
          "hydra.sweep.dir=$RUNNER_TEMP/speed" -- train.py >> "$GITHUB_STEP_SUMMARY"
