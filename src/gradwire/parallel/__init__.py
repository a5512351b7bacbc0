"""Models spread over ranks."""
