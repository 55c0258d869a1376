"""Out-of-bag evaluation and conformal calibration."""
