name: "<<name>>"
description: Private, tested LLM endpoints on GPU machines
runtime:
  name: python
  options:
    toolchain: pip
    virtualenv: .venv
options:
  # Machines change and vanish between runs.
  refresh: always
