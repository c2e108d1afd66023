"""What serves the screen and stores nothing: toggles, a unit's details, the playground and previews."""
