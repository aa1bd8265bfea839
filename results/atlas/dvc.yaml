# Written by earthadapt, for `dvc metrics diff` and `dvc plots show`.
metrics: [metrics.json]
plots:
  - metrics.csv: {template: bar_horizontal, x: score, y: run, title: "atlas"}
