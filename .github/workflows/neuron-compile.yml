# Runs the real neuronx-cc on a tiny model. It needs AWS's package index but no chip.
# This workflow has not been run yet.
name: neuron-compile

on: workflow_dispatch

permissions:
  contents: read

jobs:
  compile:
    runs-on: ubuntu-22.04
    timeout-minutes: 120
    strategy:
      fail-fast: false
      matrix:
        target: [inf2, trn2]
        sdk:
          - neuronx-cc==2.21.33363.0 torch-neuronx==2.8.0.2.10.16998 neuronx_distributed==0.15.22404
          - neuronx-cc==2.26.6360.0 torch-neuronx==2.9.0.2.15.32035 neuronx_distributed==0.19.28492
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Install the runtime library, which torch-neuronx links
        run: |
          wget -qO- https://apt.repos.neuron.amazonaws.com/GPG-PUB-KEY-AMAZON-AWS-NEURON.PUB | sudo tee /etc/apt/trusted.gpg.d/neuron.asc
          echo "deb https://apt.repos.neuron.amazonaws.com jammy main" | sudo tee /etc/apt/sources.list.d/neuron.list
          sudo apt-get update && sudo apt-get install -y aws-neuronx-runtime-lib aws-neuronx-collectives
      - run: pip install --extra-index-url https://pip.repos.neuron.amazonaws.com ".[neuron]" ${{ matrix.sdk }}
      - name: Write a tiny model's config
        run: |
          python -c "from transformers import LlamaConfig; LlamaConfig(vocab_size=4096, hidden_size=256, intermediate_size=512, num_hidden_layers=2, num_attention_heads=4, num_key_value_heads=2).save_pretrained('tiny')"
      - run: >-
          nxd-generation check tiny --compile --instance_type ${{ matrix.target }} --tensor_parallel_size 2
          --batch_size 2 --sequence_length 256 --torch_dtype bfloat16
