"""What users do with runs. Each module serves one command."""
