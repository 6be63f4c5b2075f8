"""Results for programs: JSON, CSV and the reports of CI systems."""
