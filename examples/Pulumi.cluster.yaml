# yaml-language-server: $schema=../docs/stack.schema.json
# One large model over two hosts of your own, and a small one on the cheapest machine that fits it.
config:
  gpunode:presets:
    large: {preset: llama-3.3-70b, context: 32768, served_name: large}
  gpunode:groups:
    big:
      machine:
        provider: ssh
        hosts: {gpu-a: ops@10.0.0.11, gpu-b: ops@10.0.0.12}
      driver: {install: true, reboot: true}
      cluster: true
      discovery: {address: 10.0.0.0/24}
      fabrics:
        ib: ["mlx5_0:1", "mlx5_1:1"]
      engines:
        vllm: {preset: large, memory_share: 0.92}
    small:
      machine: {provider: vast, max_usd_per_hour: 0.80}
      engines:
        sglang: {preset: qwen3-8b}
      limits: {idle: 30m}
