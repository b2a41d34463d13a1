hardware:
  cpu: {platform: cpu}
  sim: {platform: sim}
  h100: {platform: cuda, arch: sm90, devices: 8, memory_gib: 79.6}
  h200: {platform: cuda, arch: sm90, devices: 8, memory_gib: 140.4}
