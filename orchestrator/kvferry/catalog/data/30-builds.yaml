builds:
  vllm-0.36.0:
    aliases: [0.36.0, v0.36.0]
    vllm: 0.36.0
    stock: true
    images: ["vllm/vllm-openai:v0.36.0", "vllm/vllm-openai:v0.36.0-*"]
    connectors:
      cuda: [nixl]
      cpu: [nixl]
      sim: [nixl]
