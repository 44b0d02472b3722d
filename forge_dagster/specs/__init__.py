"""What users declare, as frozen values that know their file and line."""
