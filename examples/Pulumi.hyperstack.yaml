# yaml-language-server: $schema=../docs/stack.schema.json
# One L40 on Hyperstack, with the models on a volume that outlives it.
#   pulumi config set --secret gpunode:hyperstack_api_key
config:
  gpunode:allow_from: [self]
  gpunode:groups:
    chat:
      machine: {provider: hyperstack, region: CANADA-1, gpu: L40, max_usd_per_hour: 1.20}
      volume: {size_gb: 200}
      engines:
        ollama:
          context: 32768
          models: ["qwen3:32b"]
      limits: {idle: 30m, enforced_by: watch} # only while gpunode watch runs
