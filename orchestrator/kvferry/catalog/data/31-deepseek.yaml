x-v3: &v3
  architectures: [DeepseekV3ForCausalLM]
  model_type: deepseek_v3
  num_hidden_layers: 61
  first_k_dense_replace: 3
  num_nextn_predict_layers: 1
  hidden_size: 7168
  intermediate_size: 18432
  num_attention_heads: 128
  n_routed_experts: 256
  num_experts_per_tok: 8
  n_shared_experts: 1
  moe_intermediate_size: 2048
  kv_lora_rank: 512
  q_lora_rank: 1536
  qk_rope_head_dim: 64
  qk_nope_head_dim: 128
  v_head_dim: 128
  max_position_embeddings: 163840
  vocab_size: 129280
x-v3.2: &v32
  <<: *v3
  architectures: [DeepseekV32ForCausalLM]
  model_type: deepseek_v32
  index_n_heads: 64
  index_head_dim: 128
  index_topk: 2048
x-v4-flash: &flash
  architectures: [DeepseekV4ForCausalLM]
  model_type: deepseek_v4
  num_hidden_layers: 43
  num_nextn_predict_layers: 1
  hidden_size: 4096
  num_attention_heads: 64
  num_key_value_heads: 1
  head_dim: 512
  qk_rope_head_dim: 64
  q_lora_rank: 1024
  n_routed_experts: 256
  num_experts_per_tok: 6
  n_shared_experts: 1
  moe_intermediate_size: 2048
  index_n_heads: 64
  index_head_dim: 128
  index_topk: 512
  sliding_window: 128
  max_position_embeddings: 1048576
  vocab_size: 129280
  compress_ratios:
    [0, 0, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4,
     128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 0]
x-v4-pro: &pro
  <<: *flash
  num_hidden_layers: 61
  hidden_size: 7168
  num_attention_heads: 128
  q_lora_rank: 1536
  n_routed_experts: 384
  moe_intermediate_size: 3072
  index_topk: 1024
  compress_ratios:
    [128, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128,
     4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4,
     128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 0]
x-v4.1-flash: &v41
  <<: *flash
  architectures: [DeepseekV41ForCausalLM]
  model_type: deepseek_v41
  num_hidden_layers: 40
  num_nextn_predict_layers: 3  # The stages of the DSpark drafter.
  hidden_size: 5120
  q_lora_rank: 1280
  n_routed_experts: 384
  moe_intermediate_size: 2304
  index_n_heads: 32
  kv_source_layer_ids: [2, 8, 14, 20]
  index_source_layer_ids: [2, 8, 14, 20, 24, 28, 32, 36]
  dspark_n_routed_experts: 128
  compress_ratios:
    [0, 0, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1,
     1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 0, 0, 0]

# The FP8 sizes of V3, R1 and V3.2 are computed from their parameters, with the MTP layer.
models:
  deepseek-ai/DeepSeek-V3: {family: deepseek-v3, weights_gb: 685, expert_bits: 8, config: *v3}
  deepseek-ai/DeepSeek-R1: {family: deepseek-v3, weights_gb: 685, expert_bits: 8, config: *v3}
  deepseek-ai/DeepSeek-V3.2: {family: deepseek-v32, weights_gb: 685, expert_bits: 8, config: *v32}
  nvidia/DeepSeek-V3.2-NVFP4:
    {family: deepseek-v32, weights_gb: 350, expert_bits: 4.5, archs: ["sm1??"], config: *v32}
  deepseek-ai/DeepSeek-V4-Flash:
    {family: deepseek-v4, weights_gb: 160, expert_bits: 4.25, config: *flash}
  Eco-Tech/DeepSeek-V4-Flash-w8a8-mtp:
    family: deepseek-v4
    aliases: [DeepSeek-V4-Flash-W8A8]
    weights_gb: 301
    expert_bits: 8
    platforms: [ascend]
    config: *flash
  deepseek-ai/DeepSeek-V4-Pro:
    {family: deepseek-v4, weights_gb: 865, expert_bits: 4.25, config: *pro}
  deepseek-ai/DeepSeek-V4.1-Flash:
    family: deepseek-v41
    weights_gb: 510.3
    engram_gb: 196.6
    expert_bits: 4.25
    min_vllm: 0.31.0
    config: *v41

x-accelerators: &accelerators [cuda, rocm, ascend]
presets:
  # By name, since other makers' models share V3's architecture and not its parsers.
  - when: {model: ["*/DeepSeek-V3", "*/DeepSeek-R1"], platform: *accelerators, trait: tokenizer}
    engine:
      {tool-call-parser: deepseek_v3, enable-auto-tool-choice: true, reasoning-parser: deepseek_v3}
  - when: {model: "*/DeepSeek-R1", platform: *accelerators, trait: tokenizer}
    engine: {reasoning-parser: deepseek_r1}
  - when: {family: deepseek-v32, platform: *accelerators, trait: tokenizer}
    engine:
      tokenizer-mode: deepseek_v32
      tool-call-parser: deepseek_v32
      enable-auto-tool-choice: true
      reasoning-parser: deepseek_v3
  - when: {family: deepseek-v4, platform: *accelerators, trait: tokenizer}
    engine:
      tokenizer-mode: deepseek_v4
      tool-call-parser: deepseek_v4
      enable-auto-tool-choice: true
      reasoning-parser: deepseek_v4
  - when: {family: deepseek-v41, platform: *accelerators, trait: tokenizer}
    engine:
      tokenizer-mode: deepseek_v41
      tool-call-parser: deepseek_v41
      enable-auto-tool-choice: true
      reasoning-parser: deepseek_v41

  - when: {family: [deepseek-v4, deepseek-v41], platform: [cuda, rocm]}
    engine: {kv-cache-dtype: fp8}
  - when: {family: deepseek-v4, platform: [cuda, rocm]}
    engine: {block-size: 256}
  - when: {family: deepseek-v4, connector: "*", platform: *accelerators}
    engine: {disable-hybrid-kv-cache-manager: false}  # Old builds turn it off under a connector.

  # AITER's MLA decode kernel faults on V3 with an FP8 cache and blocks of 1.
  - when: {family: deepseek-v3, platform: rocm}
    engine: {kv-cache-dtype: fp8, block-size: 16}
    env: {VLLM_ROCM_USE_AITER_MLA: 0, TORCHINDUCTOR_BENCHMARK_KERNEL: 0}

  - when: {model: "*/DeepSeek-V4-Flash-w8a8*", platform: ascend}
    engine: {quantization: ascend}
  - when: {family: deepseek-v4, platform: ascend}
    engine:
      model-loader-extra-config: {enable_multithread_load: "true", num_threads: 128}
      safetensors-load-strategy: prefetch
    env: {OMP_NUM_THREADS: 10, TASK_QUEUE_ENABLE: 1}
    cold_start: 8m
  - when: {family: deepseek-v4, platform: ascend, tp: 16}
    cold_start: 60m
  - when: {family: deepseek-v4, platform: ascend, role: [aggregated, decode]}
    engine:
      compilation-config: {cudagraph_mode: FULL_DECODE_ONLY}
      additional-config:
        ascend_compilation_config: {enable_npugraph_ex: true, enable_static_kernel: false}
        enable_cpu_binding: true
        multistream_overlap_shared_expert: true
    env: {HCCL_BUFFSIZE: 1024}
  - when: {family: deepseek-v4, platform: ascend, role: aggregated}
    engine: {block-size: 128, async-scheduling: true}
    env: {VLLM_ASCEND_ENABLE_FLASHCOMM1: 1}
  - when: {family: deepseek-v4, platform: ascend, connector: mooncake}
    engine: {block-size: 32, kv-transfer-config: {kv_connector: MooncakeHybridConnector}}
    env:
      {VLLM_RPC_TIMEOUT: 3600000, VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS: 30000, HCCL_EXEC_TIMEOUT: 204}
  - when: {family: deepseek-v4, platform: ascend, role: prefill}
    engine:
      enforce-eager: true
      additional-config:
        {enable_cpu_binding: true, enable_shared_expert_dp: true, enable_dsa_cp: true}
    env: {HCCL_BUFFSIZE: 2560, HCCL_CONNECT_TIMEOUT: 120, VLLM_PREFIX_CACHE_RETENTION_INTERVAL: 4096}
  - when: {family: deepseek-v4, platform: ascend, role: decode}
    engine: {additional-config: {recompute_scheduler_enable: true}}
    env: {HCCL_CONNECT_TIMEOUT: 1200}
