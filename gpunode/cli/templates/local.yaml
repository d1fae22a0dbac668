# A small model on this machine's CPU. It needs no account, root, Docker or GPU.
config:
  gpunode:groups:
    dev: # its node is dev-0
      machine: {provider: local} # through a private sshd; all files go into .gpunode/
      engines:
        ollama:
          install: conda # a small CPU build; the default is the makers' release
          context: 2048
          models:
            # A name from Ollama's library, such as "qwen3:4b", also works.
            - {hf: HuggingFaceTB/SmolLM2-135M-Instruct, name: smol}
