# yaml-language-server: $schema=../docs/stack.schema.json
# A preemptible GPU server on Selectel. docs/openstack.md has the clouds.yaml for it.
config:
  gpunode:groups:
    chat:
      machine:
        provider: openstack
        cloud: selectel
        region: ru-7
        zone: ru-7a
        flavor: GL2.6-24576-0-1GPU
        volume_type: fast
        spot: true
        usd_per_hour: 0.40 # write your own price: OpenStack tells none
      volume: {size_gb: 100}
      engines:
        ollama: {models: ["qwen3:4b"]}
      limits: {idle: 30m, max_uptime: 12h}
