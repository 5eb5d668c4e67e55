name: rocm
on:
  schedule: [{cron: "41 2 * * *"}]
jobs:
  test:
    runs-on: [self-hosted, mi300]
    accelerator: {}
    container:
      image: rocm/pytorch:rocm6.4_ubuntu24.04_py3.12_pytorch_release_2.6.0
      options: --device /dev/kfd --device /dev/dri
    steps:
      - run: pytest tests
