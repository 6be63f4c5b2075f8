"""Results for CI systems. `junit`, `github` and `sarif` know the formats; each command has a module of its own."""
