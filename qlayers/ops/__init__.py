"""One record for each fused operation. Its formula defines what every back end must compute."""
