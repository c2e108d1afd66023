"""Controls, charts and text that show the view and send events."""
