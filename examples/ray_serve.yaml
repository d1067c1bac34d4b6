# serve run examples/ray_serve.yaml
http_options:
  host: 127.0.0.1
  port: 8000
applications:
  - name: nxd
    import_path: nxd_generation.ray_serve:build
    args:
      serve: HuggingFaceTB/SmolLM2-135M-Instruct --sequence_length 1024
    deployments:
      - name: model
        num_replicas: 2
        max_ongoing_requests: 64
        ray_actor_options:
          num_cpus: 1
          # On Neuron, as many as the model's tp_degree:
          # resources: {neuron_cores: 2}
