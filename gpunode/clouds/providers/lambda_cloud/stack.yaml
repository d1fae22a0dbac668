# One GPU from Lambda. It needs LAMBDA_API_KEY, or:
#   pulumi config set --secret gpunode:lambda_api_key
config:
  # Who may reach SSH: your address now, and any that you add. Lambda's global firewall rules
  # admit everyone until you narrow them in its console.
  gpunode:allow_from: [self]
  gpunode:groups:
    chat:
      count: 1 # the nodes are chat-0, chat-1 and so on
      machine:
        provider: lambda
        gpu: A10 # without this, the cheapest that the models fit
        # region: us-east-1 # without this, any that has one in stock
        max_usd_per_hour: 1.50 # for each node; gpunode offers shows the prices
      # volume: {size_gb: 100} # keeps the models, and goes on billing, after pulumi destroy
      engines:
        ollama: # or llamacpp, vllm or sglang
          context: 16384
          models: ["qwen3:4b"]
      limits: # the node ends its own billing, and the next pulumi up rents another
        idle: 30m
        max_uptime: 12h
        then: destroy # Lambda cannot park a machine, so its disk is lost
        # Lambda has only keys to the whole account, and this puts yours on the node.
        # With `watch` it stays here, and the limits hold only while gpunode watch runs.
        enforced_by: node
