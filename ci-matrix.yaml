# The example fleet's settings. Every key is optional.
images:
  gaudi-stable: vault.habana.ai/gaudi-docker/1.19.1/ubuntu22.04/habanalabs/pytorch-installer-2.5.1:latest
  gaudi-next: vault.habana.ai/gaudi-docker/1.20.0/ubuntu22.04/habanalabs/pytorch-installer-2.6.0:latest
  cuda: pytorch/pytorch:2.6.0-cuda12.4-cudnn9-devel
  rocm: rocm/pytorch:rocm7.0_ubuntu24.04_py3.12_pytorch_release_2.8.0

# The examples are not for GitHub to run, and the action is this repository itself.
output: workflows/rendered
action: ./
