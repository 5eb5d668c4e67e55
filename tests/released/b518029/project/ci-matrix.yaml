images:
  gaudi-stable: vault.habana.ai/gaudi-docker/1.18.0/ubuntu22.04/habanalabs/pytorch-installer-2.6.0:latest
  gaudi-next: vault.habana.ai/gaudi-docker/1.20.0/ubuntu22.04/habanalabs/pytorch-installer-2.6.0:latest
  cuda: {image: "ghcr.io/acme/ci:main", software: cuda 12.4}
  built: {image: "acme/built:ci", dockerfile: Dockerfile}
output: rendered
action: acme/ci-matrix@1a2b3c4d5e1a2b3c4d5e1a2b3c4d5e1a2b3c4d5e
compatibility:
  - {software: gaudi 1.21, host: "==1.20.*", verdict: mismatch, reason: hangs in test_pipe}
watchdog: {enabled: true, cron: "7,37 * * * *", cancel: true, retry: true, quarantine: true, include: [weekly-*.yml], exclude: [docs.yml]}
traces: {url-prefix: "https://traces.example/", path-prefix: /mnt/traces, perfetto: "https://perfetto.example"}
pins:
  actions/checkout: 0123456789012345678901234567890123456789
