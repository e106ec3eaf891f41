"""Results for people and for other programs: terminal tables, progress, and exports."""
