"""Default calibration and evaluation text, sampled from the source model."""
