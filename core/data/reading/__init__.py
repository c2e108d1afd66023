"""Reading the user's files and tables into checked rows."""
