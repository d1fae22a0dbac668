# One GPU from RunPod. It needs RUNPOD_API_KEY, or:
#   pulumi config set --secret gpunode:runpod_api_key
config:
  gpunode:groups:
    chat:
      count: 1 # the nodes are chat-0, chat-1 and so on
      machine:
        provider: runpod
        gpu: [RTX 4090, RTX A5000] # without this, the cheapest that the models fit
        disk_gb: 40 # for the engines and the models; it outlasts a stop, and goes with the node
        max_usd_per_hour: 0.80 # for each node; gpunode offers shows the prices
      engines:
        ollama: # or llamacpp, vllm or sglang
          context: 16384
          models: ["qwen3:4b"]
      limits: # the node stops its own GPU's billing, and the next pulumi up brings it back
        idle: 30m
        max_uptime: 12h
