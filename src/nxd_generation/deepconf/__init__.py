"""Deep Think with Confidence (Fu et al. 2025, arXiv 2508.15260): sample many traces, drop unsure ones, and vote."""
