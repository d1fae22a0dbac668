# yaml-language-server: $schema=../docs/stack.schema.json
# Three rented GPUs that run only when they are needed, and one of them during office hours.
# Keep `gpunode router` running: it wakes a node for the first request, and more under load.
config:
  gpunode:router: {}
  gpunode:max_usd_per_hour: 2.00   # holds with all three running
  gpunode:groups:
    chat:
      machine:
        provider: vast
        gpu: RTX 4090
        max_usd_per_hour: 0.60
      count: 3
      engines:
        ollama:
          model: qwen3:4b
      scale:
        down_after: 15m
        schedule:
          - {days: mon-fri, hours: "08:00-18:00", zone: Europe/Berlin, min: 1}
      limits:                      # for each node
        hours_per_day: 12
        usd_per_month: 120
