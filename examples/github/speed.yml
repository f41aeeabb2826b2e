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
      - name: Measure
        run: >-
          python -m mlbench 'env.revision=HEAD^1,worktree' measure.seconds=60
          "hydra.sweep.dir=$RUNNER_TEMP/speed" -m -- train.py
      - name: Gate
        if: ${{ !cancelled() }}
        run: >-
          python -m mlbench report "$RUNNER_TEMP/speed" --max-ratio 1.05
          --format md >> "$GITHUB_STEP_SUMMARY"
      - name: Why
        if: ${{ failure() }}
        run: |
          python -m mlbench why 'env.revision=HEAD^1,worktree' "hydra.sweep.dir=$RUNNER_TEMP/why" -m -- train.py
          python -m mlbench report "$RUNNER_TEMP/why" --format md >> "$GITHUB_STEP_SUMMARY"
