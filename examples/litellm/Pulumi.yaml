name: gateway
description: A LiteLLM configuration from the outputs of a gpunode stack
runtime:
  name: python
  options:
    toolchain: pip
    virtualenv: ../../.venv
