"""torch-xla: running the graphs on a PJRT device, and lowering them to check them against Neuron's rules."""
