"""The tuned CPU back end: each graph is traced once, then replayed over fixed buffers by native kernels."""
