"""KL divergence, confidence intervals, controls, baselines and verdicts. All are pure functions."""
