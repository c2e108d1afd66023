"""What a stage is, and the stages that several tasks share."""
