# snakemake --workflow-profile slurm --config study=paper
# This replaces profiles/default. Add your slurm_account and slurm_partition to default-resources.
executor: slurm
jobs: 50
local-cores: 4

rerun-triggers: mtime
ignore-incomplete: true
rerun-incomplete: true
nolock: true
scheduler: greedy
quiet: [rules, host, reason]
# One job can use every Earth Engine request that is allowed, and a second takes over as it ends.
resources: {fetching_jobs: 2}

# Training goes on from its last saved state, after pre-emption and after a time limit alike.
slurm-requeue: true
retries: 3
keep-going: true
# A shared file system may take a while to show another node's file.
latency-wait: 60

# Runtimes are in minutes, and follow the authors' limits for fine-tuning and adaptation.
default-resources:
  mem_mb: 8000 * attempt
  runtime: 240 * attempt
set-threads:
  train: &threads 5
  train_for_now: *threads
  evaluate: 2
  map_part: 8
set-resources:
  train: &training
    gpu: 1
    mem_mb: 16000 + 8000 * attempt
    runtime: 1440
  train_for_now: *training
  fine_tune: *training
  play: *training  # hosted models are played on the login node, by play_hosted
  evaluate:
    gpu: 1
    mem_mb: 8000 + 8000 * attempt
    runtime: 360 * attempt
  reconstruct:
    gpu: 1
    runtime: 30
