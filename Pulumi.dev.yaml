# yaml-language-server: $schema=docs/stack.schema.json
config:
  gpunode:groups:
    dev:
      machine: {provider: local}
      engines:
        ollama:
          install: conda
          context: 2048
          models:
            - {hf: HuggingFaceTB/SmolLM2-135M-Instruct, name: smol}
