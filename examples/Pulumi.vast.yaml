# yaml-language-server: $schema=../docs/stack.schema.json
# Two 24 GB cards from Vast.ai's marketplace.
#   pulumi config set --secret gpunode:vast_api_key
config:
  gpunode:max_usd_per_hour: 1.10
  gpunode:groups:
    coder:
      count: 2
      machine:
        provider: vast
        gpu: [RTX 3090, RTX 4090]
        disk_gb: 40
        min_download_mbps: 500
        countries: [US, CA]
        max_usd_per_hour: 0.60
      engines:
        llamacpp:
          context: 16384
          model: {hf: Qwen/Qwen2.5-Coder-7B-Instruct-GGUF, file: Q8_0, name: coder}
      limits: {idle: 30m, max_uptime: 12h}
