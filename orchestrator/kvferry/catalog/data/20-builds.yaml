# Fixes that rules ask about:
#   mori-combine     MoRI's combine() gets the routing of the dispatch; without it EP32 is corrupt.
#   moriio-indexer   MoRIIO moves the indexer cache, with its own row size.
#   mtp-topk-scores  The MTP draft has the score buffer that the b12x indexer needs under DCP.
builds:
  vllm-0.36.0:
    aliases: [0.36.0, v0.36.0]
    vllm: 0.36.0
    stock: true
    fixes: [mori-combine, moriio-indexer]
    platforms:
      cuda: {image: "vllm/vllm-openai:v0.36.0", connectors: [kvferry, nixl, nixl-push]}
      rocm:
        image: vllm/vllm-openai-rocm:v0.36.0
        connectors: [moriio, moriio-read, nixl, kvferry]
      cpu: {image: "vllm/vllm-openai:v0.36.0", connectors: [kvferry, nixl, nixl-push]}
      sim:
        image: vllm/vllm-openai:v0.36.0
        connectors: [kvferry, nixl, nixl-push, moriio, moriio-read, mooncake]
  vllm-0.26.0:
    aliases: [0.26.0, v0.26.0]
    vllm: 0.26.0
    stock: true
    fixes: [moriio-indexer]
    platforms:
      cuda: {image: "vllm/vllm-openai:v0.26.0", connectors: [nixl]}
      rocm: {image: "vllm/vllm-openai-rocm:v0.26.0", connectors: &amd [moriio, moriio-read, nixl]}
  vllm-0.25.1:
    aliases: [0.25.1, v0.25.1]
    vllm: 0.25.1
    stock: true
    fixes: [moriio-indexer]
    platforms:
      cuda: {image: "vllm/vllm-openai:v0.25.1", connectors: [nixl]}
      rocm: {image: "vllm/vllm-openai-rocm:v0.25.1", connectors: *amd}
  vllm-0.24.0:
    aliases: [0.24.0, v0.24.0]
    vllm: 0.24.0
    stock: true
    fixes: [moriio-indexer]
    platforms:
      cuda: {image: "vllm/vllm-openai:v0.24.0", connectors: [nixl]}
      rocm: {image: "vllm/vllm-openai-rocm:v0.24.0", connectors: *amd}
  vllm-0.23.0:
    aliases: [0.23.0, v0.23.0]
    vllm: 0.23.0
    stock: true
    lacks: [moriio-indexer]
    platforms:
      cuda: {image: "vllm/vllm-openai:v0.23.0", connectors: [nixl]}
      rocm: {image: "vllm/vllm-openai-rocm:v0.23.0", connectors: *amd}

  # A nightly of 2026-09-22. Its version is inferred: the first release that serves V4.1-Flash.
  vllm-nightly-0961bbae:
    vllm: 0.31.0
    platforms:
      cuda:
        image: vllm/vllm-openai:nightly-0961bbae2894d574be790d219651824eb199318e
        connectors: [nixl]

  # The pins of ROCm/MAD pull request 176. Its vLLM commit is not published, so a topology
  # that names this build gives its own image. The version is inferred.
  mad-pr176:
    vllm: 0.24.0
    fixes: [moriio-indexer]
    lacks: [mori-combine]
    platforms:
      rocm: {connectors: [moriio, moriio-read]}
  # ROCm/MAD's later pins: upstream vLLM of 2026-08-20 with ten commits for GLM. No public image.
  mad-094820b5d:
    vllm: 0.27.0
    fixes: [mori-combine, moriio-indexer]
    platforms:
      rocm:
        connectors: [moriio, moriio-read]
        image:
          base: rocm/vllm-dev:ci_base-dedbf6be8b1afa17a6220473b9c8c98242ac1c03
          apt: [git, build-essential, cmake, ninja-build, libssl-dev, pkg-config]
          env:
            MORI_GPU_ARCHS: "{arch}"
            PYTORCH_ROCM_ARCH: "{arch}"
            VLLM_TARGET_DEVICE: rocm
            BUILD_UMBP: "OFF"
            BUILD_UMBP_SPDK: "OFF"
          pip: [meson==0.64.0, "pybind11[global]", prettytable, tqdm, flydsl==0.3.1]
          sources:
            - repository: https://github.com/ROCm/mori.git
              commit: 624002c897a3
              replaces: [amd-mori, amd-mori-nightly, mori]
              isolated: true
            - repository: https://github.com/raviguptaamd/aiter.git
              commit: 624e43586b
              replaces: [amd-aiter, aiter]
            - repository: https://github.com/raviguptaamd/vllm.git
              commit: 094820b5deeb1b93733586ca8942589e385a25dc
              replaces: [vllm]

  # The b12x fork for RTX PRO 6000, of 2026-06-21. Its version is inferred from that date.
  b12x-df8ad3b:
    vllm: 0.23.0
    lacks: [mtp-topk-scores]
    platforms:
      cuda:
        image: voipmonitor/vllm:dark-devotion-df8ad3b-b12x5af873a-dcpglobaltopk-cu132-20260621
        connectors: [nixl]
  b12x-df8ad3b-mtpdcpfix:
    vllm: 0.23.0
    fixes: [mtp-topk-scores]
    platforms:
      cuda:
        image: madeby561/vllm:dark-devotion-df8ad3b-b12x5af873a-dcpglobaltopk-cu132-20260621-mtpdcpfix
        connectors: [nixl]

  ascend-0.23.0rc1:
    vllm: 0.23.0
    platforms:
      ascend:
        image: ascend/vllm-ascend:v0.23.0rc1-a3-openeuler
        other_images: ["ascend/vllm-ascend:v0.23.0rc1*"]
        connectors: [mooncake]
