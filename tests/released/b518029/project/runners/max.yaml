kind: xpu
labels: [self-hosted, pvc]
maintenance: waits for a fan
