# yaml-language-server: $schema=../docs/stack.schema.json
# Three hosts behind a jump host, shared by a team. It needs two secrets:
#   pulumi config set --secret --path gpunode:secrets.sudo
#   pulumi config set --secret --path gpunode:secrets.registry_token
config:
  gpunode:clients: [default, ci]
  gpunode:groups:
    coder:
      machine:
        provider: ssh
        jump: ops@bastion.example.com
        key_file: ~/.ssh/lab
        sudo_password: sudo
        hosts:
          gpu-a: ops@10.0.0.11
          gpu-b: ops@10.0.0.12:2222
          spare:
            address: ops@10.0.0.13
            engines:
              llamacpp: {device: cpu, context: 4096}
      models_dir: /data/models
      engines:
        llamacpp:
          version: b11541
          context: 16384
          model: {hf: Qwen/Qwen2.5-Coder-7B-Instruct-GGUF, file: Q8_0, name: coder}
      timeouts: {step: 1h30m}
      steps:
        token:
          run: (umask 077; printf %s "$REGISTRY_TOKEN" > ~/.registry-token)
          check: test -s ~/.registry-token
          remove: rm ~/.registry-token
          secrets: [registry_token]
