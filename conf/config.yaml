# A primary config of your own starts in the same way: see docs/reference.md.
defaults:
  - mlbench
  - _self_
