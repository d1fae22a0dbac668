# yaml-language-server: $schema=../docs/stack.schema.json
# One GPU machine that you can already reach as `ssh workstation`.
config:
  gpunode:groups:
    chat:
      machine: {provider: ssh, hosts: [workstation]}
      engines:
        ollama:
          context: 32768
          models: ["qwen3:4b", nomic-embed-text]
      access: {local_port: 8000}
