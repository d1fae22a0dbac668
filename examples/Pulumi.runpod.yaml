# yaml-language-server: $schema=../docs/stack.schema.json
# A 48 GB card in one of RunPod's European data centers, with a volume that outlives the stack.
#   pulumi config set --secret gpunode:runpod_api_key
config:
  gpunode:groups:
    coder:
      machine:
        provider: runpod
        gpu: [L40S, RTX 6000 Ada]
        region: [EU-RO-1, EU-NL-1]
        max_usd_per_hour: 1.00
        if_taken: replace # a new pod gets the same volume, so nothing is lost
      volume: {size_gb: 100}
      engines:
        llamacpp:
          context: 16384
          model: {hf: Qwen/Qwen2.5-Coder-7B-Instruct-GGUF, file: Q8_0, name: coder}
      limits: {idle: 30m, max_uptime: 12h}
