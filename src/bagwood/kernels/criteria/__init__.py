"""Node statistics, histograms, gains and leaf values."""
