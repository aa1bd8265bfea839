# Every pinned library, for `snakemake --sdm conda` or `conda env create -f envs/environment.yaml`.
name: earthadapt
channels:
  - conda-forge
dependencies:
  - python=3.11
  - pip
  - pip:
      - -r constraints.txt
