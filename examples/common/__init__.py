"""What every example shares: the command line, the training loop, cached features, files and reports."""
