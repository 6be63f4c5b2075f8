"""Reading the numbers for `--weights`. These modules need numpy, so they are imported on use."""
