# A GPU machine of your own. gpunode doctor checks it, and changes nothing.
config:
  gpunode:groups:
    chat:
      machine:
        provider: ssh
        hosts:
          # Write your host here: user@address:port, or an alias from ~/.ssh/config.
          gpu: ops@gpu.example.com
        # key_file: ~/.ssh/id_ed25519
        # jump: ops@bastion.example.com
      engines:
        ollama: # or llamacpp, vllm or sglang
          context: 16384
          models: ["qwen3:4b"]
          # device: cpu # on a host without an NVIDIA GPU
