"""Running a file as Python would, and finding its lines again."""
