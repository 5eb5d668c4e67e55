name: nightly

on:
  schedule:
    - cron: "23 0 * * *"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  unit-tests:
    runs-on: [self-hosted, gaudi2]
    timeout-minutes: 300
    accelerator:
      stall-timeout: 15m
      targets:
        - image: gaudi-stable
        - image: gaudi-next
        - {image: cuda, runs-on: [self-hosted, h100], devices: 4}
        - {image: rocm, runs-on: [self-hosted, mi300], events: [schedule]}
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - run: pip install .
        stall-timeout: 40m # compiling is silent
      - run: pytest tests/unit
