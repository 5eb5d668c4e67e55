# A profiling nightly for a torchtitan checkout: DeepSeek-v3 on 8 H100s, with FSDP 8 and EP 4, for 20 steps.
name: profiling

on:
  schedule:
    - cron: "41 2 * * *"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  deepseek-v3:
    runs-on: [self-hosted, h100]
    timeout-minutes: 90
    accelerator:
      image: cuda
      devices: 8
      model: H100
      profile: true
      settings: workflows/deepseek-v3.toml
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - run: pip install .
      - name: Train
        run: torchrun --nproc_per_node 8 -m torchtitan.train --job.config_file workflows/deepseek-v3.toml
        stall-timeout: 10m
