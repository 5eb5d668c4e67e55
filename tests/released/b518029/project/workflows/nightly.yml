name: nightly
on:
  schedule: [{cron: "23 0 * * *"}]
  workflow_dispatch:
jobs:
  unit-tests:
    runs-on: [self-hosted, gaudi2]
    timeout-minutes: 300
    accelerator:
      stall-timeout: 15m
      busy-timeout: 1h30m
      exit-timeout: 90s
      timeout: off
      progress: "^epoch"
      preflight: enforce
      on-hang: stop
      env: {SUITE: unit}
      targets:
        - image: gaudi-stable
        - {name: next, image: gaudi-next, requires: {firmware: ">=1.19.1"}, preflight: warn}
        - image: cuda
          runs-on: [self-hosted, h100]
          devices: 4
          model: H100
          options: --gpus all --shm-size 16g
          events: [schedule]
          profile: true
          settings: ds_config.json
    steps:
      - uses: actions/checkout@v4
      - run: pip install .
        stall-timeout: 40m
      - run: pytest tests/unit
      - run: print("checked")
        shell: python3 {0}
        on-hang: warn
      - run: echo ${{ secrets.LICENCE }} > licence
        env: {PATH: "/opt/mine:/usr/bin:/bin"}
      - run: ./notify.sh
        guard: false
  built:
    runs-on: ${{ vars.GPU_RUNNER }}
    accelerator: {image: built, container: false, candidates: [self-hosted, h100]}
    steps:
      - run: docker run --gpus all "$CI_MATRIX_IMAGE" pytest
