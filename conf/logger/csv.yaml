# @package _global_
# metrics.csv alone.
logger:
  kind: csv
