"""Private, tested LLM endpoints on GPU machines. The Pulumi resources are in `components`."""
