# yaml-language-server: $schema=../docs/stack.schema.json
# One URL for a team: two GPU hosts serve, and a small third host runs the router.
config:
  gpunode:router:
    runs_on: edge
  gpunode:clients:
    ann@example.com: {}
    ben@example.com: {tokens_per_day: 2000000}
    ci: {requests_per_minute: 60, concurrent: 4, models: [coder], expires: "2030-01-01"}
  gpunode:allow_from: [203.0.113.0/24]
  gpunode:groups:
    edge:
      machine:
        provider: ssh
        hosts: {edge: admin@edge.example.com}
      access:
        mode: https
        cors: ["https://chat.example.com"]
    chat:
      machine:
        provider: ssh
        hosts: {gpu-1: admin@gpu-1.example.com, gpu-2: admin@gpu-2.example.com}
      rollout: {drain: 2m}
      engines:
        vllm:
          model: {hf: Qwen/Qwen2.5-Coder-7B-Instruct, name: coder}
