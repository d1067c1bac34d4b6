"""AWS Neuron through neuronx_distributed's ModelBuilder v2. No NKI kernels, so one path serves every chip."""
