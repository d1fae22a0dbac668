# yaml-language-server: $schema=../docs/stack.schema.json
# One H100 on Lambda, in any region that has one, with the models on a volume that outlives it.
#   pulumi config set --secret gpunode:lambda_api_key
config:
  gpunode:allow_from: [self]
  gpunode:groups:
    chat:
      machine: {provider: lambda, gpu: H100, max_usd_per_hour: 4.50}
      volume: {size_gb: 100} # the next machines stay in its region
      engines:
        ollama:
          context: 32768
          models: ["qwen3:32b"]
      # Lambda cannot park. The node destroys itself, with the key to your whole account.
      limits: {idle: 30m, then: destroy, enforced_by: node}
