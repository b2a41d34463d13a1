x-glm-5: &glm5
  architectures: [GlmMoeDsaForCausalLM]
  model_type: glm_moe_dsa
  num_hidden_layers: 78
  first_k_dense_replace: 3
  num_nextn_predict_layers: 1
  hidden_size: 6144
  intermediate_size: 12288
  num_attention_heads: 64
  n_routed_experts: 256
  num_experts_per_tok: 8
  n_shared_experts: 1
  moe_intermediate_size: 2048
  kv_lora_rank: 512
  q_lora_rank: 2048
  qk_rope_head_dim: 64
  qk_nope_head_dim: 192
  v_head_dim: 256
  index_n_heads: 32
  index_head_dim: 128
  index_topk: 2048
  max_position_embeddings: 202752
  vocab_size: 154880
x-glm-5.2: &glm52
  {<<: *glm5, index_topk_freq: 4, index_skip_topk_offset: 3, max_position_embeddings: 1048576}
x-bf16: &bf16 {family: glm-dsa, weights_gb: 1507, expert_bits: 16}
x-fp8: &fp8 {family: glm-dsa, weights_gb: 756, expert_bits: 8}
x-nvfp4: &nvfp4 {family: glm-dsa, weights_gb: 465, expert_bits: 4.5, archs: ["sm1??"]}

# Inferred: the sizes of GLM-5 and 5.1, from 5.2's equal shape, and GLM-5.3's geometry.
models:
  zai-org/GLM-5: {<<: *bf16, config: *glm5}
  zai-org/GLM-5-FP8: {<<: *fp8, config: *glm5}
  nvidia/GLM-5-NVFP4: {<<: *nvfp4, config: *glm5}
  zai-org/GLM-5.1: {<<: *bf16, config: *glm5}
  zai-org/GLM-5.1-FP8: {<<: *fp8, config: *glm5}
  nvidia/GLM-5.1-NVFP4: {<<: *nvfp4, config: *glm5}
  zai-org/GLM-5.2: {<<: *bf16, config: *glm52}
  zai-org/GLM-5.2-FP8: {<<: *fp8, config: *glm52}
  nvidia/GLM-5.2-NVFP4: {<<: *nvfp4, config: *glm52}
  amd/GLM-5.2-MXFP4:
    {family: glm-dsa, weights_gb: 438, expert_bits: 4.25, archs: [gfx950], config: *glm52}
  madeby561/GLM-5.2-NVFP4-REAP-504B:
    {<<: *nvfp4, weights_gb: 318, config: {<<: *glm52, n_routed_experts: 168}}
  zai-org/GLM-5.3: {<<: *fp8, config: *glm52, min_vllm: 0.29.0, aliases: [GLM-5.3-FP8]}
  zai-org/GLM-5.3-BF16: {<<: *bf16, config: *glm52, min_vllm: 0.29.0}
  nvidia/GLM-5.3-NVFP4: {<<: *nvfp4, config: *glm52, min_vllm: 0.29.0}
  gpustack/GLM-5.3-W4A8:
    family: glm-dsa
    weights_gb: 399
    expert_bits: 4.125
    archs: [sm90]
    min_vllm: 0.29.0
    config: *glm52

presets:
  - when: {family: glm-dsa, platform: [cuda, rocm]}
    engine: {kv-cache-dtype: fp8}
  - when: {family: glm-dsa, platform: [cuda, rocm, ascend], trait: tokenizer}
    engine:
      tool-call-parser: glm47
      enable-auto-tool-choice: true
      reasoning-parser: glm45  # The same class as glm47 in 0.36.0, and all that old builds know.
      chat-template-content-format: string

  - when: {family: glm-dsa, platform: rocm}
    engine: {block-size: 1}
    env:
      VLLM_ROCM_USE_AITER_MLA: 1
      VLLM_SPARSE_INDEXER_MAX_LOGITS_MB: 64  # With more, an 8K prompt faults a gfx942 GPU.
      # A long prompt can keep a rank in one collective for longer than the watchdog allows.
      TORCH_NCCL_ENABLE_MONITORING: 0
      TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC: 1800
      TORCH_NCCL_DUMP_ON_TIMEOUT: 0
      TORCH_NCCL_BLOCKING_WAIT: 0
      TORCH_NCCL_ASYNC_ERROR_HANDLING: 1
  - when: {family: glm-dsa, platform: rocm, role: decode}
    engine:
      compilation-config: {cudagraph_mode: FULL_AND_PIECEWISE, use_inductor_graph_partition: true}
  - when: {model: ["*/GLM-5.2*", "*/GLM-5.3*"], platform: rocm}
    env: {VLLM_ROCM_USE_AITER_FP8BMM: 0}
  - when: {model: ["*/GLM-5.2*", "*/GLM-5.3*"], arch: gfx942}
    env: {MORI_SHMEM_HEAP_SIZE: 34359738368}
  - when: {model: ["*/GLM-5.2*", "*/GLM-5.3*"], arch: gfx942, role: decode}
    engine: {compilation-config: {use_inductor_graph_partition: false}}

  - when: {family: glm-dsa, build: "b12x-*"}
    engine:
      attention-backend: B12X_MLA_SPARSE
      load-format: safetensors  # fastsafetensors refuses the checkpoint's repeated tensors.
      compilation-config: {pass_config: {fuse_allreduce_rms: true}}
  - when: {model: "*/GLM-5.2-NVFP4*", build: "b12x-*"}
    engine:
      quantization: modelopt_fp4
      hf-overrides:
        use_index_cache: true
        index_topk_pattern: FFFSSSFSSSFSSSFSSSFSSSFSSSFSSSFSSSFSSSFSSSFSSSFSSSFSSSFSSSFSSSFSSSFSSSFSSSFSSS

  - when: {family: glm-dsa, platform: ascend}
    env: {VLLM_ASCEND_ENABLE_FUSED_MC2: 1, ACL_OP_INIT_MODE: 1, ASCEND_A3_ENABLE: 1}
