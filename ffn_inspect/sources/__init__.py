"""Where a checkpoint's bytes come from: a folder, the Hub or its cache."""
