kind: gaudi
model: HL-225
devices: 8
labels: [self-hosted, intel, gaudi2, gaudi-1.19] # the last lets render keep new images off runner-x
driver: 1.19.1
firmware: 1.19.1
