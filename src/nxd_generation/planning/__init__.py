"""What fits where: instances, this host, and a model's memory. Nothing here needs weights or the SDK."""
